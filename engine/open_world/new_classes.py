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
# The weights and buffers that have a row for each class or superclass.
PER_CLASS = re.compile(
    r"class_embed|label_enc|superclass_embed|is_trained|trained_means|in_lesson_head"
    r"|distance(?=\.(means|usual))|^prototypes(?!\.whitening)"
)
WITHOUT_UNKNOWN = ("distance", "in_lesson_head", "prototypes")  # these have no row for it
ADDED_BY_LESSONS = ("prototypes.", "lesson_head.", "in_lesson_head")


def _class_embedding(
    label: int, samples: list[Sample], backbone: Backbone, runtime: Runtime
) -> Array:
    """Returns the summed embeddings of a few of the class's objects, as (D,)."""
    total = np.zeros(backbone.pretrained_shape[0])
    showing = [sample for sample in samples if label in sample.labels]
    for sample in deterministic_subset(showing, CROPS_OF_A_CLASS):
        image, boxes = read_image(sample.path, sample.size), sample.boxes[sample.labels == label]
        total += embed_crops(backbone, image, boxes[:1], runtime)[0]
    return total


def cluster_superclasses(
    classes: ClassSplit, samples: list[Sample], backbone: Backbone, runtime: Runtime
) -> ClassSplit:
    """Returns `classes` with the K that lack a superclass clustered into about √K, by embedding."""
    labels = [label for label, name in enumerate(classes.superclasses) if name == UNGROUPED]
    groups = list(range(len(labels)))
    if len(labels) > 2:
        backbone.to(runtime.device).eval()
        embeddings = [_class_embedding(label, samples, backbone, runtime) for label in labels]
        tree = linkage(unit(np.stack(embeddings)), "ward")
        groups = broadcast(fcluster(tree, math.ceil(len(labels) ** 0.5), "maxclust").tolist())
    superclasses = list(classes.superclasses)
    for label, group in zip(labels, groups, strict=True):
        first_member = labels[groups.index(group)]
        superclasses[label] = f"like {classes.names[first_member]}"
    return replace(classes, superclasses=tuple(superclasses))


def expand_class_heads(start: Checkpoint[Config], model: DeformableDETR) -> Checkpoint[Config]:
    """Returns the checkpoint with the model's classes. Known ones keep their weights, by name."""
    old, new, fresh = start.classes, model.classes, model.state_dict()
    added = {name: fresh[name] for name in fresh if name.startswith(ADDED_BY_LESSONS)}
    if old == new:
        return replace(start, weights=added | start.weights)
    known = old.known(start.task)
    # Both map a row of the new head to its row in the old one.
    class_rows = {label: row for row, label in enumerate(old.labels_in(new)[:known])}
    class_rows[new.unknown] = old.unknown
    superclass_rows = {
        new.superclass_names.index(name): old.superclass_names.index(name)
        for name in old.superclasses[:known]
        if name in new.superclass_names
    }
    superclass_rows[-1] = -1  # unknown
    weights = added | start.weights
    moments = dict(start.optimizer_state.moments)
    for name in start.weights.keys() & fresh.keys():
        if layer := PER_CLASS.search(name):
            rows = superclass_rows if layer[0] == "superclass_embed" else class_rows
            if layer[0] in WITHOUT_UNKNOWN:
                rows = {row: old_row for row, old_row in rows.items() if old_row < known}
            weights[name] = fresh[name].clone()
            weights[name][list(rows)] = start.weights[name][list(rows.values())]
            moments.pop(name, None)
    state = replace(start.optimizer_state, moments=moments)
    return replace(start, classes=new, weights=weights, optimizer_state=state)
