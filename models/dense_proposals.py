"""Picks boxes from a dense head's points, by NMS with box voting (Gidaris and Komodakis, 2015).

B images, S points, N proposals. Boxes are corners, in cells.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from models.general_head import GeneralOutputs
from models.layers import in_float32
from util.box_ops import gather_rows, iou, nms_topk

VOTERS, VOTING_IOU = 1000, 0.7


class Proposals(NamedTuple):
    """A head's best boxes before NMS."""

    rows: Tensor  # (B, N), into its points
    boxes: Tensor  # (B, N, 4)
    scores: Tensor  # (B, N)

    def select(self, count: int, max_iou: float, exact: bool = True) -> tuple[Tensor, Tensor]:
        """Returns the rows and boxes that NMS keeps. Each box is the mean of those close to it."""
        kept, _ = nms_topk(self.boxes, self.scores, max_iou, count, exact=exact)
        overlaps = iou(gather_rows(self.boxes, kept)[:, :, None], self.boxes[:, None])
        votes = (overlaps > VOTING_IOU) * self.scores[:, None].square() + 1e-12
        with in_float32(votes):
            boxes = votes @ self.boxes / votes.sum(-1, keepdim=True)
        return self.rows.gather(1, kept), boxes

    def score_of(self, boxes: Tensor) -> Tensor:
        """Returns the score that this head gives to other boxes, by its own that overlap them."""
        overlaps = iou(boxes[:, :, None], self.boxes[:, None])
        return ((overlaps / 0.8).clamp(max=1) * self.scores[:, None]).amax(-1)


def best_proposals(head: GeneralOutputs, scores: Tensor, extent: Tensor) -> Proposals:
    """Returns the best boxes by the (B, S) scores, clipped to their images."""
    scores = scores.detach() * (head.points < extent[..., :2]).all(-1)
    scores, rows = F.pad(scores, (0, VOTERS)).topk(VOTERS)
    rows = rows.clamp(max=head.points.shape[0] - 1)  # a small image repeats its last point
    boxes = gather_rows(head.boxes.detach(), rows).clamp(min=0).minimum(extent)
    return Proposals(rows, boxes, scores)
