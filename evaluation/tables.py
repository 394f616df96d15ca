"""Lays results out as tables: Markdown for the console, and CSV and LaTeX beside it."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from evaluation.paper_inputs import Record, differences_from_paper
from evaluation.published import TABLE_1
from util.files import write_text
from util.process import is_main_process, log
from util.structures import UNKNOWN

Table = list[list[str]]  # the first row is the header

TITLES = {
    "unknown_recall": "U-Recall",
    "map_previous": "mAP prev",
    "map_current": "mAP cur",
    "map_both": "mAP",
    "unknown_recall_at_10": "U-Recall@10",
    "unknown_ap": "Unknown AP",
    "wilderness_impact": "WI",
    "open_set_errors": "A-OSE",
}
CLASS_TITLES = {
    "ap": "COCO mAP",
    "ap50": "AP50",
    "precision": "Precision",
    "recall": "Recall",
    "objects": "Objects",
    "shown": "Shown",
}
DECIMALS = {"wilderness_impact": 4, "open_set_errors": 0, "objects": 0, "shown": 0}  # else 1
_MAPS = ("map_previous", "map_current", "map_both")
PAPER_COLUMNS = (  # the task and the metric of each column of O1O's Table 1
    *((1, name) for name in ("unknown_recall", "map_both")),
    *((task, name) for task in (2, 3) for name in ("unknown_recall", *_MAPS)),
    *((4, name) for name in _MAPS),
)


def cell(name: str, value: float | None) -> str:
    """Returns a metric's value as text, with the decimals that the papers give it."""
    return "-" if value is None else f"{value:.{DECIMALS.get(name, 1)}f}"


def spread(values: Sequence[Any], decimals: int = 1) -> str:
    """Returns the mean of some runs' figures, with their deviation if there are several."""
    if None in values:
        return "-"
    deviation = f" ± {stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{decimals}f}{deviation}"


def metrics_table(rows: Mapping[str, Record], corner: str = "") -> Table:
    """Returns a table of every open-world metric, with a row for each titled record."""
    body = [[title, *(cell(name, row[name]) for name in TITLES)] for title, row in rows.items()]
    return [[corner, *TITLES.values()], *body]


def class_table(record: Record) -> Table:
    """Returns a record's class report: all known classes, the unknown objects, then each class."""
    report = record["class_report"]
    rows = [("all known classes", report["known"]), (UNKNOWN, report["unknown"])]
    if record["task"] > 1:
        rows += [("earlier classes", report["previous"]), ("new classes", report["current"])]
    rows += report["known_classes"].items()
    rows += [(f"{UNKNOWN}: {name}", row) for name, row in report["unknown_classes"].items()]
    body = [[title, *(cell(name, row.get(name)) for name in CLASS_TITLES)] for title, row in rows]
    return [[f"Task {record['task']}", *CLASS_TITLES.values()], *body]


def task_table(record: Record) -> Table:
    """Returns one task's class report if it has one, and else its open-world metrics by source."""
    if "class_report" in record:
        return class_table(record)
    sources = record["by_source"] if len(record["by_source"]) > 1 else {}
    corner = scoring_of(record) if "evaluation" in record else ""
    return metrics_table({f"task {record['task']}": record} | sources, corner)


def task_summary(record: Record) -> str:
    """Returns what is printed after one task's evaluation: a caption, its table and the notes."""
    return "\n".join([caption(record), markdown(task_table(record)), *notes(record)])


def result_tables(name: str, records: Sequence[Record]) -> dict[str, Table]:
    """Returns the tables of `--eval` by file name: any class reports, and then the paper's."""
    tables = {
        f"{name}-task{record['task']}": class_table(record)
        for record in records
        if "class_report" in record
    }
    by_task = {f"task {record['task']}": record for record in records}
    tables[name] = paper_table(records)
    tables[f"{name}-details"] = metrics_table(by_task, scoring_of(records[0]))
    return tables


def spread_table(rows: Mapping[str, Sequence[Record]]) -> Table:
    """Returns a table of the main metrics, with a row for each titled group of seeds."""
    names = ("unknown_recall", "map_both", "unknown_recall_at_10", "unknown_ap")
    table = [["", "Seeds", *(TITLES[name] for name in names)]]
    for title, runs in rows.items():
        table.append([title, str(len(runs)), *(spread([run[n] for run in runs]) for n in names)])
    return table


def _published_rows(records: Sequence[Record], columns: Sequence[tuple[int, str]]) -> Table:
    """Returns the published rows, if every record is of the same whole test list."""
    test_lists = {record["list"] for record in records}
    if len(test_lists) > 1 or any(record["subset"] for record in records):
        return []
    rows = []
    for method, line in TABLE_1.get(test_lists.pop(), {}).items():
        figures = dict(zip(PAPER_COLUMNS, line.split(), strict=True))
        rows.append([f"{method} (published)", *(figures.get(column, "-") for column in columns)])
    return rows


def paper_table(records: Sequence[Record]) -> Table:
    """Returns these tasks' results as the paper's Table 1, with its rows if they are comparable."""
    by_task = {record["task"]: record for record in records}
    columns = [(task, name) for task, name in PAPER_COLUMNS if task in by_task]
    columns += [(task, name) for task in by_task if task > 4 for name in _MAPS]
    table = [["Method", *(f"T{task} {TITLES[name]}" for task, name in columns)]]
    table += _published_rows(records, columns)
    for scoring in dict.fromkeys([records[0]["evaluation"]["scoring"], "paper"]):
        metrics = {task: record["by_scoring"].get(scoring, {}) for task, record in by_task.items()}
        cells = [cell(name, metrics[task].get(name)) for task, name in columns]
        table.append([f"{records[0]['method']}, {scoring} scoring (this run)", *cells])
    return table


def notes(*records: Record) -> list[str]:
    """Returns the lines under a table: why a figure is missing, and what is not as in the paper."""
    lines, last = [], records[-1]
    if "class_report" in last:
        shown = "that predict.py shows" if "evaluation" in last else "in the file"
        lines.append("COCO mAP is the mean AP over IoU 0.5 to 0.95, and AP50 the AP at IoU 0.5.")
        lines.append(f"Precision and recall are those of the detections {shown}, at IoU 0.5.")
    if last["unknown_recall"] is None:
        lines.append("The unknown metrics are undefined: these images hold no unknown object.")
    if absent := [name for name, ap in last["ap_per_class"].items() if ap is None]:
        lines.append(f"mAP leaves out what these images do not show: {', '.join(absent)}.")
    return lines + differences_from_paper([record for record in records if "training" in record])


def caption(record: Record) -> str:
    """Returns a line that names the benchmark and the images that a record was scored on."""
    subset = "a subset of " if record["subset"] else ""
    return (
        f"{record['benchmark']}: {record['images']:,} images, {subset}list {record['list']} "
        f"(digest {record['list_digest']})"
    )


def scoring_of(record: Record) -> str:
    """Returns the words that name a record's scoring in the corner of its table."""
    return f"{record['evaluation']['scoring']} scoring"


def markdown(table: Table) -> str:
    """Returns the table as Markdown, with columns that also line up as plain text."""
    table = [[text.replace("|", "\\|") for text in row] for row in table]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first, *rest in (table[0], rule, *table[1:]):
        cells = [text.rjust(width) for text, width in zip(rest, widths[1:], strict=True)]
        lines.append("| " + " | ".join([first.ljust(widths[0]), *cells]) + " |")
    return "\n".join(lines)


def _latex_row(row: list[str]) -> str:
    special = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$"}
    escapes = str.maketrans(special | {sign: "\\" + sign for sign in "&%$#_{}"})
    return " & ".join(text.translate(escapes) for text in row) + r" \\"


def _latex(table: Table) -> str:
    header, *body = map(_latex_row, table)
    alignment = "l" + "r" * (len(table[0]) - 1)
    begin, end = r"\begin{tabular}{" + alignment + "}", r"\end{tabular}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", end])


def _csv(table: Table) -> str:
    buffer = io.StringIO()
    for title, *cells in table:
        if title.startswith(("=", "+", "-", "@")):  # a spreadsheet would take it for a formula
            title = f"'{title}"
        csv.writer(buffer).writerow([title, *("" if text == "-" else text for text in cells)])
    return buffer.getvalue()


def write_table(stem: Path, table: Table, note: str, after: Sequence[str] = ()) -> None:
    """Writes `stem` as .md, .csv and .tex, with `note` above the table and `after` below it."""

    def comment(text: str) -> str:
        return f"% {' '.join(text.split())}"

    write_text(stem.with_suffix(".csv"), _csv(table))
    page = "\n".join([note, "", markdown(table), "", *after])
    write_text(stem.with_suffix(".md"), page.rstrip() + "\n")
    latex = "\n".join([comment(note), _latex(table), *map(comment, after)])
    write_text(stem.with_suffix(".tex"), latex + "\n")


def show_tables(folder: Path, tables: Mapping[str, Table], note: str, after: list[str]) -> None:
    """Prints each table, and writes it into `folder` under its name."""
    log(f"\n{note}")
    for name, table in tables.items():
        log(f"\n{markdown(table)}")
        if is_main_process():
            write_table(folder / name, table, note, after)
    log("\n".join([*after, "", f"Tables: {folder / next(iter(tables))}.md, .csv and .tex"]))
