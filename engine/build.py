"""A config and a ClassSplit to a model."""

from engine.config import Config
from models.deformable_detr import DeformableDETR
from models.o1o import O1O
from models.prob import PROB
from util.structures import ClassSplit


def build_model(config: Config, classes: ClassSplit, task: int) -> DeformableDETR:
    match config.model.method:
        case "o1o":
            return O1O(config.model, config.loss, classes, task)
        case "prob":
            return PROB(config.model, config.loss, classes, task)
        case "plain":
            return DeformableDETR(config.model, config.loss, classes, task)
