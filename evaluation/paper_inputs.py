"""Lists how a run's inputs differ from those behind the papers' published figures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evaluation.published import TABLE_1

Record = Mapping[str, Any]  # what metrics.json holds

# Each of these settings has a separate sentence below.
_DESCRIBED = {"preset", "cue", "geometry", "pseudo_labels", "replay_lists", "backbone_weights"}
_DESCRIBED |= {"suppress_true_boxes"}


def _pseudo_label_differences(training: Record) -> Iterator[str]:
    cue, geometry = training["cue"], training["geometry"]
    if cue == "none":
        yield "There were no pseudo-labels."
    elif cue == "features":
        yield "Pseudo-labels came from the backbone's features, not from surface normals."
    elif cue in ("normals", "depth", "rgb"):
        yield "Pseudo-labels came from our proposal network, not from the authors' files."
        if cue != "normals":
            yield f"That network saw {cue}, not surface normals."
        if geometry not in ("omnidata", "none"):
            yield f"Its maps came from {geometry}, not from Omnidata."
    else:
        yield f"Pseudo-labels came from {cue}, which we cannot check against the authors' files."


def _training_differences(training: Record, task: int) -> Iterator[str]:
    changed = training.get("changed_settings", {})
    if training["preset"] != "paper":
        yield f"The recipe was --preset {training['preset']}, not the paper's."
    elif settings := [f"{name} {changed[name]}" for name in changed if name not in _DESCRIBED]:
        yield f"These settings were not the paper's: {', '.join(settings)}."
    if training["backbone_weights"] != "dino":
        yield f"The backbone's weights were {training['backbone_weights']}, not DINO's."
    yield from _pseudo_label_differences(training)
    if not changed.get("suppress_true_boxes"):
        yield "Overlapping true boxes were all kept, where the release drops some."
    if task > 1 and changed.get("replay_lists") != "authors":
        yield "The replay images were not taken from the authors' lists."
    if training["precision"] != "fp32":
        yield f"Training was in {training['precision']}, not in fp32."


def _differences(record: Record) -> Iterator[str]:
    if "trained_by" not in record["training"]:  # the authors' checkpoints have only that
        yield from _training_differences(record["training"], record["task"])
    if not record["evaluation"]["official_batches"]:
        yield "Test images were evaluated alone, not in the release's padded batches."


def _with_heading(lines: list[str]) -> list[str]:
    return ["Differences from the paper's inputs:", *lines] if lines else []


def differences_from_paper(records: Sequence[Record]) -> list[str]:
    """Returns the lines that stand under a table of these tasks, if the paper has its benchmark."""
    comparable = [record for record in records if record.get("list") in TABLE_1]
    tasks_of: dict[str, list[str]] = {}
    for record in comparable:
        for sentence in _differences(record):
            tasks_of.setdefault(sentence, []).append(str(record["task"]))
    lines = [
        f"- {sentence}" if len(tasks) == len(records) else f"- Task {', '.join(tasks)}: {sentence}"
        for sentence, tasks in tasks_of.items()
    ]
    return _with_heading(lines)


def _ood_differences(training: Record) -> Iterator[str]:
    if training["preset"] != "paper":
        yield f"The recipe was --preset {training['preset']}, not the paper's."
    if training["max_steps"]:
        yield f"Training stopped after {training['max_steps']:,} steps."
    yield f"The backbone's weights were {training['backbone_weights']}, not MSRA's."
    if share := training.get("held_out"):
        yield f"Up to {share:.0%} of the training images were held out, to fit thresholds."
    if training["precision"] != "fp32":
        yield f"Training was in {training['precision']}, not in fp32."


def ood_differences_from_paper(records: Sequence[Record]) -> list[str]:
    """Returns the lines that stand under a table of these OOD runs, if it has published rows."""
    comparable = [record["training"] for record in records if record["published"]]
    sentences = (sentence for training in comparable for sentence in _ood_differences(training))
    return _with_heading([f"- {sentence}" for sentence in dict.fromkeys(sentences)])
