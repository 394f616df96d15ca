"""The metrics and tables of class-incremental (iOD) and open-vocabulary (OCA) detection."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from evaluation.coco import ap50_by_class
from evaluation.open_world import ap_by_class, match_detections
from evaluation.published import INCREMENTAL_TABLE, VOCABULARY_TABLE
from evaluation.tables import Table, caption, spread
from util.structures import ClassSplit, Detections, Sample

Rows = Mapping[str, Sequence[Mapping[str, Any]]]  # each row's runs, by its title

TITLES = {
    "iod": {
        f"map{iou}{part}": f"mAP{iou}{part.replace('_', ' ')}"
        for iou in (50, 75)
        for part in ("", "_old", "_new")
    },
    "oca": {"ap_novel": "AP novel", "ap_base": "AP base", "ap_all": "AP"},
}
SETTINGS = ("voc-10+10", "voc-15+5", "voc-19+1")  # the published table's columns


def _mean(ap: Mapping[int, float], labels: range) -> float | None:
    """Over the classes that the images show."""
    values = [ap[label] for label in labels if label in ap]
    return fmean(values) if values else None


def incremental_metrics(
    samples: Sequence[Sample], found: Sequence[Detections], classes: ClassSplit
) -> dict[str, Any]:
    """VOC 2007's 11-point AP."""
    metrics: dict[str, Any] = {}
    count = classes.unknown
    for iou in (50, 75):
        verdicts = match_detections(samples, found, count, count, iou / 100)
        ap = ap_by_class(verdicts, [c for c in range(count) if verdicts.positives[c]])
        metrics[f"map{iou}"] = _mean(ap, range(count))
        metrics[f"map{iou}_old"] = _mean(ap, classes.introduced(1))
        metrics[f"map{iou}_new"] = _mean(ap, classes.introduced(2))
        metrics[f"ap{iou}_per_class"] = {n: ap.get(c) for c, n in enumerate(classes.names)}
    return metrics


def vocabulary_metrics(
    samples: Sequence[Sample], found: Sequence[Detections], classes: ClassSplit
) -> dict[str, Any]:
    ap, scored = ap50_by_class(samples, found), range(classes.known(2))
    return {
        "ap_novel": _mean(ap, classes.introduced(2)),
        "ap_base": _mean(ap, classes.introduced(1)),
        "ap_all": _mean(ap, scored),
        "ap50_per_class": {classes.names[label]: ap.get(label) for label in scored},
    }


def stage_caption(record: Mapping[str, Any]) -> str:
    encoder = record["training"].get("encoder")
    vectors = "; few-shot, by example" if encoder == "examples" else f"; vectors: {encoder}"
    apart = (
        "" if record["published"] else "; not the paper's protocol, and does not compare with it"
    )
    return caption(record) + (vectors if encoder else "") + apart


def stage_table(rows: Rows) -> Table:
    titles = TITLES[next(iter(rows.values()))[0]["host"]]
    table = [["", "Seeds", *titles.values()]]
    for title, runs in rows.items():
        table.append([title, str(len(runs)), *(spread([r[n] for r in runs]) for n in titles)])
    return table


def published_table(rows: Rows) -> Table | None:
    """SR-VAE's Table 3 or 2, with those of the rows that followed the papers' protocol."""
    ours = {title: runs for title, runs in rows.items() if all(r["published"] for r in runs)}
    if not ours:
        return None
    if next(iter(ours.values()))[0]["host"] == "oca":
        table = [["Method", "AP novel", "AP"]]
        table += [[f"{name} (published)", *row.split()] for name, row in VOCABULARY_TABLE.items()]
        for title, runs in ours.items():
            table.append([title, *(spread([r[n] for r in runs]) for n in ("ap_novel", "ap_all"))])
        return table
    columns = [(setting, metric) for metric in ("map50", "map75") for setting in SETTINGS]
    table = [["Method", *(f"{s[4:]} {TITLES['iod'][metric]}" for s, metric in columns)]]
    table += [[f"{name} (published)", *row.split()] for name, row in INCREMENTAL_TABLE.items()]
    cells: dict[str, dict[tuple[str, str], str]] = {}
    for title, runs in ours.items():  # a method's three settings share a line
        setting = runs[0]["benchmark"]
        line = cells.setdefault(title.removeprefix(f"{setting}/"), dict.fromkeys(columns, "-"))
        line |= {(setting, m): spread([run[m] for run in runs]) for m in ("map50", "map75")}
    return table + [[title, *line.values()] for title, line in cells.items()]
