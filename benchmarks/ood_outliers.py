"""Plots where a method's virtual outliers lie, beside real objects in and out of distribution."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cached_maps import IMAGES_AT_ONCE, CachedMaps
from benchmarks.ood_images import Images
from evaluation.figures import new_figure, save_figure
from models.faster_rcnn import FasterRCNN
from models.sr_vae import SRVAE
from models.two_stage import energy_score
from models.vos import VOS
from util.structures import Sample

Points = dict[str, list[list[float]]]  # each kind's energies, and its distances

IMAGES = 160  # of each list


def _features(
    model: FasterRCNN, maps: CachedMaps, samples: list[Sample], theta: float, virtual: bool = False
) -> Tensor:
    """Returns the box-head features of the confident detections, or those of their outliers."""
    features = []
    for first in range(0, min(IMAGES, len(samples)), IMAGES_AT_ONCE):
        batch = maps.batch(samples[first : first + IMAGES_AT_ONCE]).to(model.device)
        found = model.detect(batch)
        found = found.select(found.confidence >= theta)
        if virtual and isinstance(model, SRVAE):
            pyramid = model.feature_maps(found.backbone_maps)
            features.append(model.plugin.outlier_features(model, pyramid, found.rois))
        elif virtual and isinstance(model, VOS):
            features.append(model.outliers.sample(len(found.rois) // model.classes + 1))
        else:
            features.append(found.features)
    return torch.cat(features).float()


@torch.no_grad()
def outlier_points(model: FasterRCNN, maps: CachedMaps, images: Images, theta: float) -> Points:
    """Returns the energy of each kind of object, and its distance to the nearest training one."""
    with maps.runtime.autocast():
        trained = _features(model.eval(), maps, images.train, theta)
        kinds = {
            "known objects": _features(model, maps, images.test, theta),
            "real OOD objects": _features(model, maps, next(iter(images.ood.values())), theta),
            "virtual outliers": _features(model, maps, images.test, theta, virtual=True),
        }
    points = {}
    for kind, features in kinds.items():
        cosines = F.pad(F.normalize(features) @ F.normalize(trained).T, (0, 1))  # never empty
        energies = energy_score(model.classify(features)[:, :-1])
        points[kind] = [energies.tolist(), (1 - cosines.amax(1)).tolist()]
    return points


def plot_outliers(path: Path, by_method: Mapping[str, Points]) -> None:
    figure, row = new_figure(len(by_method))
    for axes, (method, points) in zip(row, by_method.items(), strict=True):
        for kind, (energies, distances) in points.items():
            median = f", median energy {np.median(energies):.1f}" if energies else ""
            axes.scatter(energies, distances, s=8, alpha=0.5, linewidths=0, label=kind + median)
        axes.set(title=method, xlabel="energy score", ylim=(0, 0.8))
        axes.legend(markerscale=3)
    row[0].set_ylabel("cosine distance to the nearest training object")
    save_figure(path, figure)
