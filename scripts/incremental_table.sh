#!/usr/bin/env bash
# SR-VAE's Table 3: iOD with and without it, in each of SETTINGS.
#   bash scripts/incremental_table.sh --data /datasets
source "$(dirname "$0")/common.sh"
ood_experiment incremental voc "$@"
flags=("${flags[@]:2}")
[[ $benchmark == voc ]] || SETTINGS=$benchmark
for setting in ${SETTINGS:-voc-10+10 voc-15+5 voc-19+1}; do
    for method in plain sr_vae; do
        ood_row "$setting/$method" --benchmark "$setting" --method "$method"
    done
done
launch ood --eval ${flags[@]+"${flags[@]}"} --output "$output"
