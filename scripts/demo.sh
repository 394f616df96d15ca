#!/usr/bin/env bash
# Install, then train and evaluate task 1 on the built-in scenes. Needs no data, weights or GPU.
# Flags go to the training: `bash scripts/demo.sh --device cpu` leaves a GPU unused.
source "$(dirname "$0")/common.sh"
cd "$root"
install requirements.txt
export PYTHON NPROC=1
launch open_world --task 1 "$@" --benchmark scenes
bash run_eval.sh "$@" --benchmark scenes
