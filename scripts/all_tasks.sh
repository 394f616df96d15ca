#!/usr/bin/env bash
# The paper's Table 1: all four tasks of a benchmark (default: mowod), then their table.
#   bash scripts/all_tasks.sh --benchmark sowod --data /datasets
source "$(dirname "$0")/common.sh"
experiment '' mowod "$@"
[[ -z $output ]] || flags+=(--output "$output")
for task in 1 2 3 4; do
    launch open_world --task "$task" "${flags[@]}"
done
launch open_world --eval "${flags[@]}"
