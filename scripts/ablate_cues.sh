#!/usr/bin/env bash
# The supplement's Table 5: what the proposal network looks at, without and with superclasses.
source "$(dirname "$0")/common.sh"
experiment cues mowod "$@"
for cue in rgb depth normals; do
    row "plain+$cue" --cue "$cue" --method plain
    row "o1o+$cue" --cue "$cue" --method o1o
done
tabulate
