import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

import main_ood
import main_open_world
from datasets.coco_classes import coco_classes
from engine.config.common import Machine
from engine.config.open_world_presets import make_config
from engine.run import Run
from engine.runtime import Runtime
from util.files import cache_folder

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
# A few steps on a few images, through every stage.
QUICK = ["--max-images", "12", "--max-steps", "3", "--batch-size", "4", "--pseudo-score", "0.1"]
SMALL = [*QUICK, "--preset", "tiny", "--short-side", "64"]
TWO_PROCESSES = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--nproc-per-node=2",
]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never touch the user's cache, except to share its compiled kernels."""
    kernels, cache = cache_folder() / "kernels", tmp_path_factory.mktemp("cache")
    kernels.mkdir(parents=True, exist_ok=True)
    (cache / "kernels").symlink_to(kernels)
    os.environ["ODDSPOT_CACHE"] = str(cache)


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"needs the reference file {path}, which is not part of the repository")
    return SHARED / path


def golden(name):
    path = shared(f"golden/{name}")
    return json.loads(path.read_text()) if path.suffix == ".json" else np.load(path)


@pytest.fixture(scope="session")
def official_file(tmp_path_factory):
    spec = importlib.util.spec_from_file_location("make", shared("golden/make_checkpoint.py"))
    maker = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode
    spec.loader.exec_module(maker)
    sys.dont_write_bytecode = before
    about = golden("model.json")
    content = maker.make_checkpoint(about["weight_seed"])
    assert maker.fingerprint(content["model"]) == about["weight_fingerprint"]
    path = tmp_path_factory.mktemp("official") / "checkpoint0029.pth"
    torch.save(content, path)
    return path


def open_world(*flags):
    main_open_world.main([str(flag) for flag in flags])


def ood(*flags):
    main_ood.main([str(flag) for flag in flags])


def bare_run(folder, config=None, start=None, **machine):
    """A run on the CPU, for calling a stage directly."""
    config = config or make_config({"benchmark": "scenes"}, 1)
    return Run(config, {}, start, Runtime(Machine(device="cpu", **machine)), folder)


def command(*words, **options):
    """Run a program of the repository in its own process."""
    environment = os.environ | {"PYTHON": sys.executable} | options.pop("env", {})
    words = [str(word) for word in words]
    return subprocess.run(
        words, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300, **options
    )


def error_of(capsys, main, *flags):
    """The one line with which a command refuses."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        main([str(flag) for flag in flags])
    assert stopped.value.code == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    return line


def read(path):
    return json.loads(Path(path).read_text())


def stamps(folder):
    return {p: p.stat().st_mtime_ns for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def weights_of(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["model"]


def same_weights(first, second):
    first, second = weights_of(first), weights_of(second)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, private_cache):
    """Tasks 1 and 2 of scenes. Tests that write to it take `run_copy`."""
    output = tmp_path_factory.mktemp("trained")
    for task in (1, 2):
        open_world("--benchmark", "scenes", "--task", task, "--output", output, *QUICK)
    return output


@pytest.fixture(scope="session")
def ood_runs(tmp_path_factory, private_cache):
    """SR-VAE on scenes, long enough to find some objects, and a plain detector from its weights."""
    output = tmp_path_factory.mktemp("ood")
    flags = ["--benchmark=scenes", "--max-images=24", "--held-out=0", "--warmup=5"]
    ood(*flags, "--steps=120", "--output", output / "sr_vae")
    start = ["--checkpoint", output / "sr_vae", "--method=plain"]
    ood(*flags, *start, "--steps=2", "--output", output / "plain")
    return output


@pytest.fixture
def shallow_dinov2(monkeypatch):
    """Two blocks in place of twelve."""
    monkeypatch.setattr("models.dinov2.SIZES", {"small": (384, 2, 6)})


def skip_open_world_figures(monkeypatch):
    """Skips an open-world evaluation's figures, which take most of a small run's time."""
    monkeypatch.setattr("engine.run.plot_losses", lambda *_: None)
    monkeypatch.setattr("engine.open_world.evaluate.plot_class_report", lambda *_: None)
    blank = Image.new("RGB", (1, 1))
    monkeypatch.setattr("engine.open_world.evaluate._draw_figures", lambda *_: blank)


@pytest.fixture
def no_figures(monkeypatch):
    skip_open_world_figures(monkeypatch)


@pytest.fixture
def run_copy(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "run"))


def voc_xml(objects, size=(64, 48)):
    items = "".join(
        f"<object><name>{name}</name><difficult>0</difficult><bndbox><xmin>{x0}</xmin>"
        f"<ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in objects
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{sides}{items}</annotation>"


def write_noise(path, rng, size=(64, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(0, 255, (size[1], size[0], 3), np.uint8)).save(path)


def write_dataset(folder, names, count=3, seed=0, suffix="png"):
    """A COCO file of noise images `1.png` and so on, which each have a box of every class."""
    rng, numbers = np.random.default_rng([seed, 1]), range(1, count + 1)
    for number in numbers:
        write_noise(folder / f"{number}.{suffix}", rng)
    images = [{"id": n, "file_name": f"{n}.{suffix}", "width": 64, "height": 48} for n in numbers]
    annotations = [
        {"image_id": number, "category_id": label + 1, "bbox": [4 + 20 * label, 4, 18, 36]}
        for number in numbers
        for label in range(len(names))
    ]
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(names)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "objects.json").write_text(json.dumps(content))
    return folder / "objects.json"


@pytest.fixture
def downloads(tmp_path):
    return write_downloads(tmp_path / "data")


def write_downloads(root):
    """A made-up VOC and COCO. COCO's image i shows a class of each task but task i % 4 + 1."""
    rng, names = np.random.default_rng(0), coco_classes("mowod").names
    lists = {
        (2007, "trainval"): ["000005", "000007", "000009"],
        (2007, "test"): ["000001", "000002"],
    }
    for (year, split), ids in (lists | {(2012, "trainval"): ["2008_000008"]}).items():
        folder = root / f"VOCdevkit/VOC{year}"
        for part in ("Annotations", "ImageSets/Main"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / f"ImageSets/Main/{split}.txt").write_text("\n".join(ids))
        for stem in ids:
            objects = [("dog", (3, 4, 40, 44)), ("sofa", (30, 2, 60, 30))]
            (folder / f"Annotations/{stem}.xml").write_text(voc_xml(objects))
            write_noise(folder / f"JPEGImages/{stem}.jpg", rng)
    (root / "coco/annotations").mkdir(parents=True)
    for split, numbers in (("train2017", range(100, 108)), ("val2017", range(1, 5))):
        images = [
            {"id": n, "file_name": f"{n:012d}.jpg", "width": 64, "height": 48} for n in numbers
        ]
        annotations = [
            {"image_id": n, "category_id": label + 1, "bbox": [2.5 + 8 * task, 3.2, 30.1, 35]}
            for n in numbers
            for task, label in enumerate((11, 25, 45, 65))
            if task != n % 4
        ]
        categories = [{"id": index + 1, "name": name} for index, name in enumerate(names)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"coco/annotations/instances_{split}.json").write_text(json.dumps(content))
        for image in images:
            write_noise(root / "coco" / split / image["file_name"], rng)
    return root
