from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import Image

from engine.config.common import Machine
from engine.config.open_world_presets import make_config
from engine.open_world import geometry_maps as maps
from engine.runtime import Runtime
from models.geometry import load_estimator, normals_of, omnidata_estimator
from tests.conftest import write_noise
from util.errors import UserError
from util.images import read_image
from util.structures import Sample

NORMAL = np.array([0.36, -0.48, -0.8])


def plane_depth(width=64, height=48):
    """Of the plane NORMAL · p = -3, seen with a focal length of the longer side."""
    v, u = np.mgrid[:height, :width]
    rays = np.dstack([(u - (width - 1) / 2) / width, (v - (height - 1) / 2) / width, u * 0 + 1])
    return -3 / (rays @ NORMAL)


def map_of(tmp_path, **flags):
    if not (tmp_path / "a.jpg").exists():
        write_noise(tmp_path / "a.jpg", np.random.default_rng(0))
    config = make_config({"benchmark": "mowod"} | flags, 1)
    samples = [Sample("a", tmp_path / "a.jpg", (64, 48))]
    (sample,) = maps.cue_images(samples, config, Runtime(Machine(device="cpu")))
    return np.asarray(read_image(sample.path))


def test_normals_are_exact_on_a_plane_and_face_the_camera_without_a_reading():
    nearness = 1 / plane_depth()
    np.testing.assert_allclose(normals_of(nearness)[1:-1, 1:-1] - NORMAL, 0, atol=1e-9)
    nearness[5, 5] = 0
    assert normals_of(nearness)[5, 5].tolist() == [0, 0, -1]


def test_a_folder_of_maps(tmp_path):
    folder = tmp_path / "maps"
    folder.mkdir()
    with pytest.raises(UserError, match="no map for 1 images, such as a"):
        map_of(tmp_path, geometry=str(folder))
    Image.fromarray((10000 * plane_depth()).astype(np.uint16)).save(folder / "a.PNG")
    assert map_of(tmp_path, geometry=str(folder))[20, 20] == pytest.approx(
        127.5 * (NORMAL + 1), abs=3
    )
    Image.new("RGB", (64, 48), (1, 2, 3)).save(folder / "a.PNG")
    assert map_of(tmp_path, geometry=str(folder))[20, 20].tolist() == [1, 2, 3]
    write_noise(folder / "depth/a.png", np.random.default_rng(0))
    with pytest.raises(UserError, match="could both be the map of a"):
        map_of(tmp_path, geometry=str(folder))


def test_a_transformers_depth_model_runs_once_for_each_image_wherever_it_lies(
    tmp_path, monkeypatch, capsys
):
    from transformers import (
        DepthAnythingConfig,
        DepthAnythingForDepthEstimation,
        Dinov2Config,
        DPTImageProcessor,
    )

    backbone = Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=56,
        out_indices=[1, 2, 3, 4], reshape_hidden_states=False,
    )  # fmt: skip
    config = DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8, head_hidden_size=8, initializer_range=0.3,
    )  # fmt: skip
    torch.manual_seed(0)
    DepthAnythingForDepthEstimation(config).save_pretrained(tmp_path / "model")
    DPTImageProcessor(size={"height": 56, "width": 56}).save_pretrained(tmp_path / "model")
    first = map_of(tmp_path, geometry=str(tmp_path / "model"))
    assert first.shape == (48, 64, 3) and first.std((0, 1)).min() > 5
    assert "which will take about" in capsys.readouterr().out
    monkeypatch.setattr(maps, "load_estimator", None)
    tmp_path = tmp_path.rename(tmp_path.with_name("moved"))  # the image and the model
    assert np.array_equal(first, map_of(tmp_path, geometry=str(tmp_path / "model")))


def test_omnidatas_padding_is_cut_off_and_its_overshoot_clamped():
    def identity(pixels):
        assert pixels.shape == (1, 3, 416, 576)
        return 1.2 * pixels

    estimate = omnidata_estimator(identity, "normals", torch.device("cpu"))
    result = estimate(Image.new("RGB", (100, 70), (250, 100, 0)))
    assert result.shape == (70, 100, 3) and (result == (255, 120, 0)).all()


@pytest.mark.parametrize("kind, inverse", [("dpt", True), ("zoedepth", False)])
def test_a_models_distances_are_not_taken_for_their_inverse(monkeypatch, kind, inverse):
    import transformers

    model, processor = MagicMock(), MagicMock()
    model.to().eval().config = SimpleNamespace(model_type=kind)
    values = torch.tensor(1 / plane_depth() if inverse else plane_depth())
    processor.return_value.to.return_value = {}
    processor.post_process_depth_estimation.return_value = [{"predicted_depth": values}]
    monkeypatch.setattr(transformers.AutoImageProcessor, "from_pretrained", lambda _: processor)
    monkeypatch.setattr(
        transformers.AutoModelForDepthEstimation, "from_pretrained", lambda _: model
    )
    normal = load_estimator("a", "normals", torch.device("cpu"))(Image.new("RGB", (64, 48)))[24, 32]
    assert (np.sign(normal / 127.5 - 1) == np.sign(NORMAL)).all()
