#!/usr/bin/env bash
# SR-VAE's Table 1 on one in-distribution set (default: voc). One plain run gives seven scores.
#   bash scripts/ood_table.sh --benchmark bdd --data /datasets
source "$(dirname "$0")/common.sh"
ood_table table voc "$@"
for method in ${METHODS:-plain generalized_odin csi gan vos sr_vae}; do
    ood_row "$method" --method "$method"
done
launch ood --eval "${flags[@]}" --output "$output"
