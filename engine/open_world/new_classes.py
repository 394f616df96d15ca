"""A class list that grows: superclasses for new classes, and weights for a model with more."""

import math
import re
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from datasets.benchmark import deterministic_subset
from engine.checkpoint import Checkpoint
from engine.config.open_world import Config
from engine.features import embed_crops
from engine.runtime import Runtime
from models.backbone import Backbone
from models.deformable_detr import DeformableDETR
from util.arrays import unit
from util.distributed import broadcast
from util.images import read_image
from util.structures import UNGROUPED, Array, ClassSplit, Sample

CROPS_OF_A_CLASS = 8


def _look_of(label: int, samples: list[Sample], backbone: Backbone, runtime: Runtime) -> Array:
    looks = [
        embed_crops(backbone, read_image(s.path, s.size), s.boxes[s.labels == label][:1], runtime)
        for s in deterministic_subset([s for s in samples if label in s.labels], CROPS_OF_A_CLASS)
    ]
    return np.asarray(np.concatenate([np.zeros((1, backbone.pretrained_shape[0])), *looks]).sum(0))


def cluster_superclasses(
    classes: ClassSplit, samples: list[Sample], backbone: Backbone, runtime: Runtime
) -> ClassSplit:
    """The K classes without a superclass form about √K, by their looks."""
    labels = [label for label, name in enumerate(classes.superclasses) if name == UNGROUPED]
    groups = list(range(len(labels)))
    if len(labels) > 2:
        backbone.to(runtime.device).eval()
        looks = np.stack([_look_of(label, samples, backbone, runtime) for label in labels])
        tree = linkage(unit(looks), "ward")
        groups = broadcast(fcluster(tree, math.ceil(len(labels) ** 0.5), "maxclust").tolist())
    superclasses = list(classes.superclasses)
    for label, group in zip(labels, groups, strict=True):
        superclasses[label] = f"like {classes.names[labels[groups.index(group)]]}"
    return replace(classes, superclasses=tuple(superclasses))


def expand_class_heads(start: Checkpoint[Config], model: DeformableDETR) -> Checkpoint[Config]:
    """The checkpoint with the model's classes. What it knows keeps its weights, by name."""
    old, new = start.classes, model.classes
    if old == new:
        return start
    known = old.known(start.task)
    classes = {new.label_or_unknown(name): row for row, name in enumerate(old.names[:known])}
    classes[new.unknown] = old.unknown
    superclasses = {
        new.superclass_names.index(name): old.superclass_names.index(name)
        for name in old.superclasses[:known]
        if name in new.superclass_names
    } | {-1: -1}
    weights, moments, fresh = dict(start.weights), dict(start.optimizer_state), model.state_dict()
    for name in weights.keys() & fresh.keys():
        if name.startswith("distance."):  # it is fitted again
            weights[name] = fresh[name]
        elif head := re.search(r"class_embed|label_enc|superclass_embed", name):
            rows = superclasses if head[0] == "superclass_embed" else classes
            weights[name] = fresh[name].clone()
            weights[name][list(rows)] = start.weights[name][list(rows.values())]
            moments.pop(name, None)
    return replace(start, classes=new, weights=weights, optimizer_state=moments)
