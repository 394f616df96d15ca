"""Proposals: reading and writing them in the authors' format, and choosing pseudo-labels."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from util.boxes import nms_mask, read_boxes, read_scores, xywh_to_xyxy, xyxy_to_xywh
from util.config import require_at_least_zero, require_fraction
from util.errors import UserError, describe
from util.files import atomic_write, read_json
from util.structures import MAX_BOXES, Array, ImageIndex, Sample

DEPTH_MODEL = "depth-anything/Depth-Anything-V2-Small-hf"
MAX_TARGETS = 64


@dataclass(frozen=True, kw_only=True)
class PseudoLabelConfig:
    cue: Annotated[
        Literal["normals", "depth", "rgb", "features", "general", "none"],
        "what the proposal network looks at; general (ours) takes the general head's boxes in its "
        "place; none trains without pseudo-labels; features only opens runs of version 0.1.0",
    ] = "normals"
    geometry: Annotated[
        str | None,
        f"where maps come from: a transformers depth model (default: {DEPTH_MODEL}, or on scenes "
        "their true maps), a folder of maps, or omnidata (the paper's; non-commercial, and it "
        "runs its authors' code)",
    ] = None
    pseudo_labels: Annotated[
        str | None,
        "use these boxes instead of training a proposal network; {task} stands for the task",
        "FILE",
    ] = None
    pseudo_count: Annotated[int, "the most pseudo-labels in an image"] = 20
    pseudo_score: Annotated[float, "the lowest score of a pseudo-label"] = 0.5
    pseudo_iou: Annotated[float, "its largest overlap with a true box or a better one"] = 0.5
    suppress_true_boxes: Annotated[
        bool, "let overlapping true boxes remove each other too, as the release does"
    ] = False

    def __post_init__(self) -> None:
        require_at_least_zero(self, "pseudo_count")
        require_fraction(self, "pseudo_score pseudo_iou")

    @property
    def trains_proposal_network(self) -> bool:
        return self.cue in ("normals", "depth", "rgb") and self.pseudo_labels is None


class Proposals(NamedTuple):
    boxes: Array  # (N, 4)
    scores: Array  # (N,)


NO_PROPOSALS = Proposals(np.zeros((0, 4)), np.zeros(0))


def with_pseudo_labels(
    sample: Sample, proposals: Proposals, unknown: int, config: PseudoLabelConfig
) -> Sample:
    """Returns the sample with the best proposals that overlap no true box and no better one."""
    if not len(proposals.scores) and not config.suppress_true_boxes:
        return sample
    order = np.argsort(-proposals.scores, kind="stable")
    confident = order[proposals.scores[order] >= config.pseudo_score]
    candidates = proposals.boxes[confident[:MAX_BOXES]]
    candidates = candidates[(candidates[:, 2:] > candidates[:, :2]).all(1)]
    true_count = len(sample.labels)
    joined = sample.joined(sample.with_objects(candidates, np.full(len(candidates), unknown)))
    protected = 0 if config.suppress_true_boxes else true_count
    limit = max(protected, min(true_count + config.pseudo_count, MAX_TARGETS))
    kept = np.flatnonzero(nms_mask(joined.boxes, config.pseudo_iou, protected))
    return joined.select(kept[:limit])


def read_proposals(path: Path, samples: list[Sample], known: Sequence[str]) -> dict[str, Proposals]:
    """Returns the file's proposals for these samples, by id. `known` are the task's classes."""
    index = ImageIndex((sample.id for sample in samples), path)
    rows_of: dict[str | None, list[int]] = {}
    try:
        content = read_json(path)
        annotations, info = content["annotations"], content.get("info")
        learnt = info.get("classes", ()) if isinstance(info, dict) else ()
        if later := [name for name in learnt if name not in known]:
            raise UserError(
                f"{path} comes from a network that learnt {later[0]!r}, which is still unknown; "
                "pass this task's own file"
            )
        for row, item in enumerate(annotations):
            rows_of.setdefault(index.find(item["image_id"]), []).append(row)
        boxes = xywh_to_xyxy(read_boxes([item["bbox"] for item in annotations]))
        scores = read_scores([item["score"] for item in annotations])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is not a pseudo-label file ({describe(error)}); it needs a list "
            '"annotations" whose entries have image_id, bbox and score'
        ) from error
    return {
        image_id: Proposals(boxes[rows], scores[rows])
        for image_id, rows in rows_of.items()
        if image_id is not None
    }


def write_proposals(
    path: Path, proposals: Mapping[str, Proposals], min_score: float, info: dict[str, Any]
) -> None:
    """Writes the proposals an entry at a time, since a full benchmark has millions."""
    with atomic_write(path) as file:
        file.write(f'{{"info": {json.dumps(info)}, "annotations": ['.encode())
        written = 0
        for image_id, (boxes, scores) in proposals.items():
            kept = scores >= min_score
            rows = xyxy_to_xywh(boxes[kept].astype(np.float64)).round(2).tolist()
            for box, score in zip(rows, scores[kept].tolist(), strict=True):
                entry = {"id": written, "image_id": image_id, "category_id": 1}
                entry |= {"bbox": box, "score": round(score, 6)}
                file.write(f"{',' if written else ''}\n{json.dumps(entry)}".encode())
                written += 1
        file.write(b"\n]}\n")
