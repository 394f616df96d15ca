"""Tables of OOD methods that were trained in pairs, with intervals of their differences."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from evaluation.bootstrap import with_intervals
from evaluation.roc import RocMetrics, Scores
from evaluation.tables import Table, spread
from util.structures import Array

Result = dict[str, Any]  # its "energies" and "images" list the ID set, and then each OOD set

MAIN = "sr_vae"  # which every other method is compared with
METRICS = {"fpr95": "FPR95", "auroc": "AUROC"}


def _roc(result: Result, sets: Mapping[int, int]) -> RocMetrics:
    """Returns a run's ID set against some OOD sets, each given with its first image's number."""
    energies, images = result["energies"], result["images"]
    outliers = Scores(
        np.concatenate([energies[index] for index in sets]),
        np.concatenate([np.array(images[index], int) + first for index, first in sets.items()]),
    )
    return RocMetrics(Scores(np.array(energies[0]), np.array(images[0], int)), outliers)


def differences(rocs: Mapping[str, Sequence[RocMetrics]], sizes: Sequence[int]) -> dict[str, Any]:
    """Returns `MAIN`'s metrics less each method's, by "method metric", with their intervals.

    `rocs` has each method's seeds. A resample gives all methods the same images and seeds.
    """
    seeds = len(rocs[MAIN])

    def measure(weights: Array) -> dict[str, float | None]:
        means = {}
        for name, by_seed in rocs.items():
            figures = [[roc.metrics(weights)[key] for key in METRICS] for roc in by_seed]
            means[name] = weights[-seeds:] @ np.array(figures, float) / seeds
        return {
            f"{name} {metric}": None if np.isnan(value) else float(value)
            for name in rocs
            for metric, value in zip(METRICS, means[MAIN] - means[name], strict=True)
        }

    return with_intervals(measure, (*sizes, seeds))


def _table(
    runs: Sequence[Mapping[str, Result]], sets: Mapping[int, int], sizes: list[int]
) -> Table:
    rocs = {name: [_roc(run[name], sets) for run in runs] for name in runs[0]}
    paired = differences(rocs, sizes)
    titles = [f"{prefix}{title}" for prefix, title in product(("", "Δ "), METRICS.values())]
    table = [["Method", "mAP", *titles]]
    for name, by_seed in rocs.items():
        row = [name, spread([run[name]["map"] for run in runs])]
        row += [spread([roc.metrics()[metric] for roc in by_seed]) for metric in METRICS]
        for key in (f"{name} {metric}" for metric in METRICS):
            interval = None if name == MAIN else paired["intervals"][key]
            row.append(
                "{:+.1f} [{:+.1f}, {:+.1f}]".format(paired[key], *interval) if interval else "-"
            )
        table.append(row)
    return table


def pair_tables(
    runs: Sequence[Mapping[str, Result]], id_images: int, ood_images: Mapping[str, int]
) -> dict[str, Table]:
    """Returns a table of all OOD sets together, and one of each if there are several."""
    sizes = [id_images, *ood_images.values()]
    firsts = dict(enumerate(np.cumsum(sizes[:-1]).tolist(), 1))
    tables = {"all": _table(runs, firsts, sizes)}
    if len(ood_images) > 1:
        for name, (index, first) in zip(ood_images, firsts.items(), strict=True):
            tables[name] = _table(runs, {index: first}, sizes)
    for name, table in tables.items():
        table[0][0] = f"OOD images: {name}"
    return tables
