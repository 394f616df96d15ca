"""Results as tables: Markdown for the console, and CSV and LaTeX beside it."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from evaluation.published import TABLE_1
from util.files import write_text
from util.process import is_main_process, log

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
_MAPS = ("map_previous", "map_current", "map_both")
PAPER_COLUMNS = (
    *((1, name) for name in ("unknown_recall", "map_both")),
    *((task, name) for task in (2, 3) for name in ("unknown_recall", *_MAPS)),
    *((4, name) for name in _MAPS),
)


def cell(name: str, value: float | None) -> str:
    decimals = {"wilderness_impact": 4, "open_set_errors": 0}.get(name, 1)
    return "-" if value is None else f"{value:.{decimals}f}"


def spread(values: Sequence[Any], decimals: int = 1) -> str:
    """The mean of some runs' figures, with their standard deviation if there are several."""
    if None in values:
        return "-"
    deviation = f" ± {stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{decimals}f}{deviation}"


def metrics_table(rows: Mapping[str, Mapping[str, Any]], corner: str = "") -> Table:
    body = [[title, *(cell(name, row[name]) for name in TITLES)] for title, row in rows.items()]
    return [[corner, *TITLES.values()], *body]


def spread_table(rows: Mapping[str, Sequence[Mapping[str, Any]]]) -> Table:
    names = ("unknown_recall", "map_both", "unknown_recall_at_10", "unknown_ap")
    table = [["", "Seeds", *(TITLES[name] for name in names)]]
    for title, runs in rows.items():
        table.append([title, str(len(runs)), *(spread([run[n] for run in runs]) for n in names)])
    return table


def paper_table(records: Sequence[Mapping[str, Any]]) -> Table:
    """The paper's Table 1 for these tasks' results, with its rows if they are comparable."""
    by_task = {record["task"]: record for record in records}
    places = [place for place, (task, _) in enumerate(PAPER_COLUMNS) if task in by_task]
    columns = [PAPER_COLUMNS[place] for place in places]
    columns += [(task, name) for task in by_task if task > 4 for name in _MAPS]
    table = [["Method", *(f"T{task} {TITLES[name]}" for task, name in columns)]]
    lists = {"" if record["subset"] else record["list"] for record in records}
    for method, figures in TABLE_1.get(lists.pop() if len(lists) == 1 else "", {}).items():
        table.append([f"{method} (published)", *(figures.split()[place] for place in places)])
    for scoring in dict.fromkeys([records[0]["evaluation"]["scoring"], "paper"]):
        figures_of = {
            task: record["by_scoring"].get(scoring, {}) for task, record in by_task.items()
        }
        cells = [cell(name, figures_of[task].get(name)) for task, name in columns]
        table.append([f"{records[0]['method']}, {scoring} scoring (this run)", *cells])
    return table


def notes(metrics: Mapping[str, Any]) -> list[str]:
    """Why a figure is missing."""
    lines = []
    if metrics["unknown_recall"] is None:
        lines.append("The unknown metrics are undefined: these images hold no unknown object.")
    if absent := [name for name, ap in metrics["ap_per_class"].items() if ap is None]:
        lines.append(f"mAP leaves out what these images do not show: {', '.join(absent)}.")
    return lines


def caption(record: Mapping[str, Any]) -> str:
    subset = "a subset of " if record["subset"] else ""
    return (
        f"{record['benchmark']}: {record['images']:,} images, {subset}list {record['list']} "
        f"(digest {record['list_digest']})"
    )


def scoring_of(record: Mapping[str, Any]) -> str:
    return f"{record['evaluation']['scoring']} scoring"


def markdown(table: Table) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first, *rest in (table[0], rule, *table[1:]):
        cells = [text.rjust(width) for text, width in zip(rest, widths[1:], strict=True)]
        lines.append("| " + " | ".join([first.replace("|", "\\|").ljust(widths[0]), *cells]) + " |")
    return "\n".join(lines)


def _latex(table: Table) -> str:
    special = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$"}

    def line(row: list[str]) -> str:
        escaped = (
            re.sub(r"[\\~^±&%$#_{}]", lambda m: special.get(m[0], "\\" + m[0]), t) for t in row
        )
        return " & ".join(escaped) + r" \\"

    head = [rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}", r"\hline", line(table[0])]
    return "\n".join([*head, r"\hline", *map(line, table[1:]), r"\hline", r"\end{tabular}"])


def write_table(stem: Path, table: Table, note: str) -> None:
    """As `stem` with .md, .csv and .tex."""
    sheet = io.StringIO()
    for title, *cells in table:  # a spreadsheet must not take a row's name for a formula
        title = f"'{title}" if title.startswith(("=", "+", "-", "@")) else title
        csv.writer(sheet).writerow([title, *("" if text == "-" else text for text in cells)])
    write_text(stem.with_suffix(".csv"), sheet.getvalue())
    write_text(stem.with_suffix(".md"), f"{note}\n\n{markdown(table)}\n")
    write_text(stem.with_suffix(".tex"), f"% {' '.join(note.split())}\n{_latex(table)}\n")


def show_tables(folder: Path, tables: Mapping[str, Table], note: str, after: list[str]) -> None:
    """Print each, and write it under its name."""
    log(f"\n{note}")
    for name, table in tables.items():
        log(f"\n{markdown(table)}")
        if is_main_process():
            write_table(folder / name, table, note)
    log("\n".join([*after, "", f"Tables: {folder / next(iter(tables))}.md, .csv and .tex"]))
