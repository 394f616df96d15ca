"""OOD results as tables. `Rows` holds each row's runs, by its title, as `metrics.json` has them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evaluation.paper_inputs import ood_differences_from_paper
from evaluation.published import OOD_TABLE_1
from evaluation.tables import Table, spread

Runs = Sequence[Mapping[str, Any]]
Rows = Mapping[str, Runs]

# The paper's order of rows, with our additions. A score that is not listed comes last.
ORDER = [name for name in OOD_TABLE_1["voc"] if name != "sr_vae"] + ["safe", "distance", "sr_vae"]
PUBLISHED_COLUMNS = [(s, metric) for s in ("coco", "openimages") for metric in ("fpr95", "auroc")]
ADDITIONS = {
    "accepted_per_100_images": "Accepted / 100 images",
    "unknown_flagged": "Flagged",
    "unknown_taken_for_id": "Taken for ID",
    "unknown_missed": "Missed",
    "fpr95_correct_id": "FPR95, correct ID",
}


class Line(NamedTuple):
    """Holds one line of a table: one score of a row's runs."""

    title: str
    score: str
    runs: Runs


def line_title(title: str, record: Mapping[str, Any], score: str) -> str:
    """Returns the title of a score's line. A method's own score takes the row's title alone."""
    if len(record["ood"]) == 1 or score == record["method"]:
        return title
    return score if title == "plain" else f"{title}: {score}"


def _position(score: str) -> int:
    return ORDER.index(score) if score in ORDER else len(ORDER)


def _lines(rows: Rows) -> list[Line]:
    """Returns a line for each score of each row, with the seeds that have that score."""
    lines = []
    for title, runs in rows.items():
        for score in dict.fromkeys(score for run in runs for score in run["ood"]):
            with_score = [run for run in runs if score in run["ood"]]
            lines.append(Line(line_title(title, with_score[0], score), score, with_score))
    return sorted(lines, key=lambda line: _position(line.score))


def _cell(figures: Runs, name: str) -> str:
    """Returns one run's figure with its bootstrap interval, or several runs' mean and deviation."""
    text = spread([of_run.get(name) for of_run in figures], 2)
    interval = figures[0].get("intervals", {}).get(name) if len(figures) == 1 else None
    return f"{text} [{interval[0]:.1f}, {interval[1]:.1f}]" if interval else text


def _mean(values: Sequence[float | None], decimals: int = 1) -> str:
    return spread(values, decimals).partition(" ")[0]


def protocol_table(rows: Rows) -> Table:
    """Returns the paper's Table 1. Its figures stand beside ours only on the whole ID test set."""
    first = next(iter(rows.values()))[0]
    columns = [(name, metric) for name in first["ood_sets"] for metric in ("fpr95", "auroc")]
    published = OOD_TABLE_1.get(first["benchmark"], {}) if first["published"] else {}
    lines = []
    for score, text in published.items():
        *figures, mean_ap = text.split()
        by_column = dict(zip(PUBLISHED_COLUMNS, figures, strict=True))
        cells = [by_column.get(column, "-") for column in columns]
        lines.append((score, [f"{score} (published)", "-", *cells, mean_ap]))
    for title, score, runs in _lines(rows):
        cells = [
            _cell([run["ood"][score][name] for run in runs], metric) for name, metric in columns
        ]
        lines.append((score, [title, str(len(runs)), *cells, _cell(runs, "map")]))
    lines.sort(key=lambda line: _position(line[0]))
    heads = ["Method", "Seeds", *(f"{metric.upper()} {name}" for name, metric in columns), "mAP"]
    return [heads, *(cells for _, cells in lines)]


def additions_table(rows: Rows) -> Table:
    """Returns our further figures, as means over the runs. `metrics.json` has their intervals."""
    heads = ["θ", "ID / OOD detections", *ADDITIONS.values(), "Mixed AUROC", "mAP after rejection"]
    table = [["Method, OOD set", *heads]]
    for title, score, runs in _lines(rows):
        theta = _mean([run["theta"] for run in runs], 3)
        mixed = _mean([(run["mixed"] or {}).get(score, {}).get("auroc") for run in runs])
        after = _mean([run["map_after_rejection"].get(score) for run in runs])
        for name in runs[0]["ood_sets"] or ["none"]:
            figures = [run["ood"][score].get(name, {}) for run in runs]
            num_id = _mean([of_run.get("id_detections") for of_run in figures], 0)
            num_ood = _mean([of_run.get("ood_detections") for of_run in figures], 0)
            cells = [_mean([of_run.get(metric) for of_run in figures]) for metric in ADDITIONS]
            table.append([f"{title}, {name}", theta, f"{num_id} / {num_ood}", *cells, mixed, after])
    return table


def ood_caption(record: Mapping[str, Any]) -> str:
    """Returns the line that says which lists of images a result was measured on."""
    sets = [("ID", record), *record["ood_sets"].items()]
    lists = [
        f"{name}: {images['list']}, {images['images']:,} images (digest {images['list_digest']})"
        for name, images in sets
    ]
    return f"{record['benchmark']}{', a subset' if record['subset'] else ''}. {'; '.join(lists)}"


def ood_notes(rows: Rows) -> list[str]:
    """Returns the notes on reading the table, missing figures, and inputs unlike the paper's."""
    notes = ["[a, b] is a 95% bootstrap interval over images; ± is the deviation over seeds."]
    for title, score, runs in _lines(rows):
        if not runs[0]["ood_sets"]:
            notes.append("FPR95 needs test images with unknown objects alone; add --ood-sets.")
        for run in runs:
            if len(run["ood"]) > 1 and score == run["stored"].get("default_score"):
                notes.append(f'predict.py takes the score of the line "{title}" by default.')
            for name, figures in run["ood"][score].items():
                if run["theta"] is None:
                    notes.append("Undefined: a detector finds no test object, so it has no θ.")
                elif "id_detections" not in figures:
                    notes.append(f"{title} is undefined: it had no training detection to fit.")
                elif figures["fpr95"] is None:
                    notes.append(
                        f"{title} is undefined on {name}: {figures['id_detections']} ID and "
                        f"{figures['ood_detections']} OOD detections reach θ."
                    )
                if run["published"] and not run["ood_sets"][name]["published"]:
                    notes.append(f"{name} is not the papers' set, so its figures do not compare.")
    records = [run for runs in rows.values() for run in runs]
    return [*dict.fromkeys(notes), *ood_differences_from_paper(records)]
