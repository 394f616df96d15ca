#!/usr/bin/env bash
# Evaluate every trained task under --output, and print the paper's table.
# Takes the flags of main_open_world.py; --checkpoint may be a folder of official O1O files.
source "$(dirname "$0")/scripts/common.sh"
open_world --eval "$@"
