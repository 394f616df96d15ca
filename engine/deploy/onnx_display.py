"""`evaluation/display.py`'s filter in the operators that ONNX has. A test holds the two equal."""

import torch
from torch import Tensor
from torchvision.ops import nms

from evaluation.display import SAME_BOX_IOU, SAME_CLASS_IOU, UNKNOWN_IOU
from util.box_ops import iou
from util.structures import DisplayThresholds


def shown_mask(
    boxes: Tensor, scores: Tensor, labels: Tensor, unknown_label: int, thresholds: DisplayThresholds
) -> Tensor:
    """Returns which of an image's detections, given best first, `filter_detections` keeps."""
    is_unknown = labels == unknown_label
    known = _after_nms(boxes, ~is_unknown & (scores >= thresholds.known), SAME_BOX_IOU)
    reach = torch.cat([boxes.flatten().abs(), torch.zeros(1)]).max()  # there may be no box
    known = _after_nms(boxes + labels[:, None] * (1 + 2 * reach), known, SAME_CLASS_IOU)
    unknown = is_unknown & (scores >= thresholds.unknown) & (scores > 0)
    overlapped = ((iou(boxes[:, None], boxes[None]) > UNKNOWN_IOU) & known).sum(1)
    unknown = _after_nms(boxes, unknown & (overlapped == 0), UNKNOWN_IOU)
    if thresholds.max_unknowns is not None:
        unknown = unknown & (unknown.long().cumsum(0) <= thresholds.max_unknowns)
    return known | unknown


def _after_nms(boxes: Tensor, candidates: Tensor, max_iou: float) -> Tensor:
    """Returns the candidates that NMS keeps. Other boxes come last, and so suppress none."""
    ranks = candidates / torch.ones_like(boxes[:, 0]).cumsum(0)
    return candidates & (torch.zeros_like(ranks).scatter(0, nms(boxes, ranks, max_iou), 1) > 0)
