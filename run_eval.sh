#!/usr/bin/env bash
# Evaluate every trained task and OOD run under --output, and print the papers' tables.
# Takes the flags of either program; --checkpoint may be a folder of official O1O files.
source "$(dirname "$0")/scripts/common.sh"
programs=$(PYTHONPATH=$root "$PYTHON" -P -m scripts.programs_to_evaluate "$@")
for program in $programs; do
    launch "$program" --eval "$@"
done
