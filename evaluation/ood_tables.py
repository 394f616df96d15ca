"""OOD results as tables. `Rows` holds each row's runs, by its title, as `metrics.json` has them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evaluation.published import OOD_TABLE_1
from evaluation.tables import Table, spread

Runs = Sequence[Mapping[str, Any]]
Rows = Mapping[str, Runs]

ORDER = [*OOD_TABLE_1["voc"]][:-1] + ["safe", "distance", "sr_vae"]
ADDITIONS = {
    "accepted_per_100_images": "Accepted / 100 images",
    "unknown_flagged": "Flagged",
    "unknown_taken_for_id": "Taken for ID",
    "unknown_missed": "Missed",
    "fpr95_correct_id": "FPR95, correct ID",
}


def _scores(rows: Rows) -> Iterator[tuple[str, str, Runs]]:
    """Each line's title, score and runs, in the paper's order."""
    lines = [(title, score, runs) for title, runs in rows.items() for score in runs[0]["ood"]]
    for title, score, runs in sorted(lines, key=lambda line: ORDER.index(line[1])):
        if len(runs[0]["ood"]) > 1:
            title = score if title == "plain" else f"{title}: {score}"
        yield title, score, runs


def _cell(figures: Runs, name: str) -> str:
    """One run's figure with its bootstrap interval, or several runs' mean and deviation."""
    text = spread([own.get(name) for own in figures], 2)
    interval = len(figures) == 1 and figures[0].get("intervals", {}).get(name)
    return f"{text} [{interval[0]:.1f}, {interval[1]:.1f}]" if interval else text


def protocol_table(rows: Rows) -> Table:
    """The paper's Table 1. Its figures stand beside ours only on the whole ID test set."""
    first = next(iter(rows.values()))[0]
    columns = [(name, metric) for name in first["ood_sets"] for metric in ("fpr95", "auroc")]
    table = [["Method", "Seeds", *(f"{metric.upper()} {name}" for name, metric in columns), "mAP"]]
    published = OOD_TABLE_1.get(first["benchmark"], {}) if first["published"] else {}
    lines = [
        (
            score,
            [title, str(len(runs))],
            [[r["ood"][score][name] for r in runs] for name, _ in columns],
            runs,
        )
        for title, score, runs in _scores(rows)
    ]
    for score in ORDER:
        if score in published:
            *figures, mean_ap = published[score].split()
            keys = [
                (name, metric) for name in ("coco", "openimages") for metric in ("fpr95", "auroc")
            ]
            known = dict(zip(keys, figures, strict=True))
            table.append(
                [f"{score} (published)", "-", *(known.get(c, "-") for c in columns), mean_ap]
            )
        for _, head, by_column, runs in (line for line in lines if line[0] == score):
            cells = [
                _cell(own, metric) for own, (_, metric) in zip(by_column, columns, strict=True)
            ]
            table.append([*head, *cells, _cell(runs, "map")])
    return table


def additions_table(rows: Rows) -> Table:
    """Means over the runs; `metrics.json` has the intervals."""
    heads = ["θ", "ID / OOD detections", *ADDITIONS.values(), "Mixed AUROC", "mAP after rejection"]
    table = [["Method, OOD set", *heads]]

    def mean(values: Sequence[float | None], decimals: int = 1) -> str:
        return spread(values, decimals).partition(" ")[0]

    for title, score, runs in _scores(rows):
        mixed = mean([(run["mixed"] or {}).get(score, {}).get("auroc") for run in runs])
        after = mean([run["map_after_rejection"].get(score) for run in runs])
        for name in runs[0]["ood_sets"] or ["none"]:
            figures = [run["ood"][score].get(name, {}) for run in runs]
            counts = (
                mean([own.get(f"{s}_detections") for own in figures], 0) for s in ("id", "ood")
            )
            cells = [mean([own.get(metric) for own in figures]) for metric in ADDITIONS]
            theta = mean([run["theta"] for run in runs], 3)
            table.append([f"{title}, {name}", theta, " / ".join(counts), *cells, mixed, after])
    return table


def ood_caption(record: Mapping[str, Any]) -> str:
    sets = {"ID": record} | record["ood_sets"]
    lists = [
        f"{name}: {own['list']}, {own['images']:,} images (digest {own['list_digest']})"
        for name, own in sets.items()
    ]
    return f"{record['benchmark']}{', a subset' if record['subset'] else ''}. {'; '.join(lists)}"


def ood_notes(rows: Rows) -> list[str]:
    """How to read the table, and why a figure is missing."""
    notes = ["[a, b] is a 95% bootstrap interval over images; ± is the deviation over seeds."]
    for title, score, runs in _scores(rows):
        if not runs[0]["ood_sets"]:
            notes.append("FPR95 needs test images with unknown objects alone; add --ood-sets.")
        for run in runs:
            for name, own in run["ood"][score].items():
                if run["theta"] is None:
                    notes.append("Undefined: a detector finds no test object, so it has no θ.")
                elif "id_detections" not in own:
                    notes.append(f"{title} is undefined: it had no training detection to fit.")
                elif own["fpr95"] is None:
                    notes.append(
                        f"{title} is undefined on {name}: {own['id_detections']} ID and "
                        f"{own['ood_detections']} OOD detections reach θ."
                    )
                if run["published"] and not run["ood_sets"][name]["published"]:
                    notes.append(f"{name} is not the papers' set, so its figures do not compare.")
    return list(dict.fromkeys(notes))
