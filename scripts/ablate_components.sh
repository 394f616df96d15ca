#!/usr/bin/env bash
# The paper's Table 3: each component added to Deformable DETR, and to PROB.
source "$(dirname "$0")/common.sh"
experiment components mowod "$@"
row plain --method plain --architecture deformable --cue none
row plain+dn_dab --method plain --cue none
row plain+dn_dab+pseudo --method plain
row o1o --method o1o
row prob --method prob --architecture deformable --cue none
row prob+dn_dab --method prob --cue none
row prob+dn_dab+pseudo --method prob
tabulate
