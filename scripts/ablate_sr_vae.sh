#!/usr/bin/env bash
# SR-VAE without each of its three parts, and without all of them.
source "$(dirname "$0")/common.sh"
ood_table parts voc "$@"
ood_row none --no-structure --no-recurrent --no-cycle
ood_row without_structure --no-structure
ood_row without_recurrent --no-recurrent
ood_row without_cycle --no-cycle
ood_row sr_vae
launch ood --eval "${flags[@]}" --output "$output"
