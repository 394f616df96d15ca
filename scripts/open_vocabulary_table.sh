#!/usr/bin/env bash
# SR-VAE's Table 2: OCA with and without it. Only the authors' regions give the table's protocol.
#   bash scripts/open_vocabulary_table.sh --data /datasets --regions /datasets/coco_props
source "$(dirname "$0")/common.sh"
ood_experiment table coco-open-vocabulary "$@"
for method in plain sr_vae; do
    ood_row "$method" --method "$method"
done
launch ood --eval "${flags[@]}" --output "$output"
