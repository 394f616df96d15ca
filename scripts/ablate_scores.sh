#!/usr/bin/env bash
# The paper's Table 2: the unknown scores, from one model and one inference pass.
source "$(dirname "$0")/common.sh"
experiment scores sowod "$@"
row o1o
tabulate --scorings max_superclass,max_class,sum,paper,objectness
