"""The inference contract, which both `DeformableDETR` and `TwoStage` meet."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from models.backbone import Backbone
from util.batch import Batch
from util.structures import DisplayThresholds


class Predictions(NamedTuple):
    """Holds a batch's N detections, image by image and best first, before any threshold."""

    images: Tensor  # (N,), the index in the batch
    boxes: Tensor  # (N, 4), corners as fractions of the image
    scores: Tensor  # (N,)
    labels: Tensor  # (N,); an unknown object has the label after the last class
    extras: dict[str, Tensor]  # (N,) each: an OOD detector's "roi_confidence" and "ood_scores"


class DetectionModel(Protocol):
    """Describes all that `oddspot.load`, `predict.py` and `export.py` ask of a model."""

    @property
    def backbone(self) -> Backbone:
        """Returns the network whose features describe objects for discovery."""

    @property
    def known(self) -> int:
        """Returns the number of classes that the model has learnt so far."""

    @property
    def scorings(self) -> tuple[str, ...]:
        """Returns the ways to score unknown objects, the default first. iOD and OCA have none."""

    def predict(self, batch: Batch, scoring: Any) -> Predictions:
        """Detects objects under one of `scorings`, or under None if there are none."""

    def display_thresholds(self, scoring: Any) -> DisplayThresholds:
        """Returns the thresholds that suit that scoring."""
