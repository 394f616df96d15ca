"""The paired comparison of OOD methods."""

import numpy as np
import pytest
import torch

from benchmarks import ood_pairs
from benchmarks.cached_maps import CachedMaps
from benchmarks.ood_images import scenes
from benchmarks.paired import differences
from datasets.loader import load_for_inference
from engine.build import restore_ood_model
from engine.checkpoint import load_ood_checkpoint
from engine.config.common import Machine
from engine.runtime import Runtime
from evaluation.roc import RocMetrics, Scores


def test_pairing_resolves_a_difference_that_the_images_would_hide():
    rng, images = np.random.default_rng(0), np.arange(60)
    inliers, outliers = Scores(rng.normal(1, 1, 60), images), rng.normal(0, 1, 60)

    def seeds(*shifts):
        return [RocMetrics(inliers, Scores(outliers + shift, 60 + images)) for shift in shifts]

    rocs = {"sr_vae": seeds(0, 0), "worse": seeds(0.1, 0.1), "unsteady": seeds(0.6, -0.4)}
    paired = differences(rocs, [60, 60])
    aurocs = [100 * (inliers.values[:, None] > outliers + shift).mean() for shift in (0, 0.1)]
    assert paired["worse auroc"] == pytest.approx(aurocs[0] - aurocs[1])
    assert 0 < paired["intervals"]["worse auroc"][0] < paired["worse auroc"] < 4
    low, high = paired["intervals"]["unsteady auroc"]
    assert low < 0 < high


def test_cached_maps_give_the_detections_of_the_whole_detector(ood_runs):
    checkpoint, runtime = (
        load_ood_checkpoint(ood_runs / "plain"),
        Runtime(Machine(precision="fp32")),
    )
    model, images = restore_ood_model(checkpoint, runtime.device), scenes(checkpoint.config.data)
    sample = images.test[5]
    with torch.no_grad():
        whole = model.detect(load_for_inference(checkpoint.config.images, [sample]))
    maps = CachedMaps(model, images.lists(), (96, 96), runtime)
    maps.attach(model)
    found = maps.detect(model, images.test, images.classes).detections[5]
    assert len(found) and found.scores == pytest.approx(whole.scores.numpy(), abs=1e-4)
    assert found.boxes * 96 / sample.size[0] == pytest.approx(whole.rois[:, 1:].numpy(), abs=0.01)


def test_the_command_compares_the_methods_and_reuses_its_runs(ood_runs, tmp_path, capsys):
    flags = [f"--checkpoint={ood_runs / 'plain'}", f"--output={tmp_path}", "--seeds=1"]
    flags.append("--ablations=no-cycle")
    ood_pairs.main([*flags, "--steps", "30", "2"])
    assert "seed 1: vos" in capsys.readouterr().out and (tmp_path / "outliers.png").exists()
    table = (tmp_path / "all.csv").read_text()
    assert [line.split(",")[0] for line in table.splitlines()[1:]] == [
        *ood_pairs.METHODS,
        "no-cycle",
    ]
    ood_pairs.main([*flags, "--steps", "30", "2"])
    assert "seed 1" not in capsys.readouterr().out and (tmp_path / "all.csv").read_text() == table
