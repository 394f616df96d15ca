#!/usr/bin/env bash
# The supplement's Table 4: other groupings of the classes into superclasses.
source "$(dirname "$0")/common.sh"
experiment groupings mowod "$@"
for grouping in A B C D; do
    row "$grouping" --grouping "$grouping"
done
tabulate
