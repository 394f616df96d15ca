#!/usr/bin/env bash
# The supplement's Figure 1: the number of pseudo-labels in an image. COUNTS overrides the list.
source "$(dirname "$0")/common.sh"
experiment pseudo_count mowod "$@"
for count in ${COUNTS:-1 3 5 10 20 30 40 50}; do
    row "$count" --pseudo-count "$count"
done
tabulate
