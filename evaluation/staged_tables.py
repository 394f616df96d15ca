"""The tables of class-incremental (iOD) and open-vocabulary (OCA) detection."""

from collections.abc import Mapping
from typing import Any

from evaluation.ood_tables import Rows
from evaluation.published import INCREMENTAL_TABLE, VOCABULARY_TABLE
from evaluation.tables import Table, caption, spread

TITLES = {
    "iod": {
        f"map{iou}{part}": f"mAP{iou}{part.replace('_', ' ')}"
        for iou in (50, 75)
        for part in ("", "_old", "_new")
    },
    "oca": {"ap_novel": "AP novel", "ap_base": "AP base", "ap_all": "AP"},
}
SETTINGS = ("voc-10+10", "voc-15+5", "voc-19+1")  # the published table's columns


def stage_caption(record: Mapping[str, Any]) -> str:
    """Returns the line that says which images and class vectors a result was measured with."""
    parts = [caption(record)]
    if encoder := record["training"].get("encoder"):
        parts.append("few-shot, by example" if encoder == "examples" else f"vectors: {encoder}")
    if not record["published"]:
        parts.append("not the paper's protocol, and does not compare with it")
    return "; ".join(parts)


def stage_table(rows: Rows) -> Table:
    """Returns each row's figures, as the mean and the deviation over its seeds."""
    titles = TITLES[_host(rows)]
    table = [["", "Seeds", *titles.values()]]
    for title, runs in rows.items():
        cells = [spread([run[metric] for run in runs]) for metric in titles]
        table.append([title, str(len(runs)), *cells])
    return table


def published_table(rows: Rows) -> Table | None:
    """Returns SR-VAE's Table 3 or 2 with the rows that followed its protocol, if any did."""
    rows = {title: runs for title, runs in rows.items() if all(run["published"] for run in runs)}
    if not rows:
        return None
    return _vocabulary_table(rows) if _host(rows) == "oca" else _incremental_table(rows)


def _host(rows: Rows) -> str:
    first_row = next(iter(rows.values()))
    return str(first_row[0]["host"])


def _vocabulary_table(rows: Rows) -> Table:
    table = [["Method", "AP novel", "AP"]]
    table += [[f"{name} (published)", *row.split()] for name, row in VOCABULARY_TABLE.items()]
    for title, runs in rows.items():
        cells = [spread([run[metric] for run in runs]) for metric in ("ap_novel", "ap_all")]
        table.append([title, *cells])
    return table


def _incremental_table(rows: Rows) -> Table:
    metrics = ("map50", "map75")
    columns = [(setting, metric) for metric in metrics for setting in SETTINGS]
    heads = [f"{name.removeprefix('voc-')} {TITLES['iod'][metric]}" for name, metric in columns]
    table = [["Method", *heads]]
    table += [[f"{name} (published)", *row.split()] for name, row in INCREMENTAL_TABLE.items()]
    lines: dict[str, dict[tuple[str, str], str]] = {}
    for title, runs in rows.items():  # a method's three settings share a line
        setting = runs[0]["benchmark"]
        line = lines.setdefault(title.removeprefix(f"{setting}/"), dict.fromkeys(columns, "-"))
        for metric in metrics:
            line[setting, metric] = spread([run[metric] for run in runs])
    return table + [[title, *line.values()] for title, line in lines.items()]
