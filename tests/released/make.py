"""Write the small run folders of `tests/test_released.py`, with the code of a release.

    python tests/released/make.py <checkout of the release> tests/released/<version>.tar.xz

The archive holds the runs, their datasets, and `expected.json`: each run's command, and what the
release detects with it. Never make an archive again to pass a test; a new release adds its own.

Three things keep it small. The models are narrow, DINOv2 too. Figures and curves are left out. And
`torch.save` rounds weights and moments to powers of two, which compress well; the release reads
its checkpoints back before it evaluates or continues them, so what it recorded fits those weights.
"""

import json
import os
import re
import shutil
import sys
import tarfile
from copy import copy
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

FOLDER = Path("/tmp/oddspot-release")  # checkpoints hold absolute paths
DINOV2 = {"depth": 2, "embed_dim": 24, "num_heads": 2, "init_values": 1.0}
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "white": (250,) * 3}
ROUNDED = "weight|pos_embed|exp_avg"  # in the names of tensors

QUICK = "--max-steps=3 --batch-size=4 --warmup=0 --device=cpu --precision=fp32"
DETR = f"main_open_world {QUICK} --width=32 --feedforward=16 --decoder-layers=2 --short-side=56"
TINY = f"{DETR} --benchmark=scenes --max-images=4 --pseudo-score=0.1"
LAPTOP = f"{DETR} --benchmark=data/boxes --backbone-weights=none --queries=12"
RCNN = f"main_ood {QUICK} --max-images=6 --width=16 --hidden=16"
COMMANDS = {  # by the folder that each writes, under runs/
    "tiny/task1": f"{TINY} --output=runs/tiny",
    "tiny/task2": f"{TINY} --output=runs/tiny --task=2",
    "laptop/task1": f"{LAPTOP} --output=runs/laptop",
    "laptop/task2": "main_open_world --device=cpu --precision=fp32 "
    "--checkpoint=runs/laptop/task1 --teach=data/blue",
    "sr_vae": f"{RCNN} --benchmark=scenes --output=runs/sr_vae",
    "plain": f"{RCNN} --benchmark=scenes --method=plain --output=runs/plain",
    "iod": f"{RCNN} --benchmark=scenes-6+4 --warp-every=1 --output=runs/iod",
    "oca": f"{RCNN} --benchmark=scenes-open-vocabulary --third-lr=2e-4 --output=runs/oca",
}
STOPPED = f"{TINY} --output=runs/stopped --save-every=0 --log-every=1"  # tiny/task1, unfinished


def write_dataset(folder, names, count, rng):
    """Writes a VOC folder without splits, whose images show a square of each named colour."""
    for part in ("Annotations", "JPEGImages"):
        (folder / part).mkdir(parents=True)
    for index in range(count):
        background = Image.fromarray(rng.integers(60, 160, (4, 6, 3), np.uint8))
        image, objects = background.resize((84, 56), Image.Resampling.NEAREST), ""
        for column, name in enumerate(names):
            x, y = 42 * column + int(rng.integers(1, 16)), int(rng.integers(1, 30))
            image.paste(COLOURS[name], (x, y, x + 24, y + 24))
            objects += (
                f"<object><name>{name}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
                f"<xmax>{x + 24}</xmax><ymax>{y + 24}</ymax></bndbox></object>"
            )
        stem = f"{folder.name}{index}"
        image.save(folder / "JPEGImages" / f"{stem}.png")
        size = "<size><width>84</width><height>56</height></size>"
        (folder / "Annotations" / f"{stem}.xml").write_text(
            f"<annotation><filename>{stem}.png</filename>{size}{objects}</annotation>"
        )


def rounded(content, name=""):
    """Returns a copy of nested dictionaries, whose weight matrices and moments have no mantissa."""
    import torch

    if isinstance(content, dict):
        content = copy(content)  # a state dict keeps its type and its metadata
        content.update({key: rounded(value, key) for key, value in content.items()})
    if torch.is_tensor(content) and content.ndim > 1 and re.search(ROUNDED, name):
        return (content.view(torch.int32) & -(1 << 23)).view(torch.float32)
    return content


def run(command):
    program, *flags = command.split()
    import_module(program).main(flags)


def run_until_second_step(command):
    """Interrupts the command as Ctrl-C would, once the detector's second step is saved."""
    from engine import train

    def save_and_stop(path, content, save=train.save):
        save(path, content)
        if (path.stem, content["step"]) == ("train", 2):
            raise KeyboardInterrupt

    with patch.object(train, "save", save_and_stop):
        try:
            run(command)
        except SystemExit as stopped:
            assert stopped.code == 130


def detections(folder, **options):
    import oddspot

    detector = oddspot.load(folder, device="cpu", precision="fp32", **options)
    found = detector("data/scene.png")
    return {"boxes": found.boxes.tolist(), "scores": found.scores.tolist(), "names": found.names}


def packed(member):
    """Filters the archive: it holds nothing that can be made again, and no owner or time."""
    if Path(member.name).name in ("figures", "tensorboard", ".lock"):
        return None
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main(checkout, archive):
    sys.path.insert(0, str(checkout))
    import timm
    import torch

    from datasets.scenes import read_scenes
    from util.files import cache_folder

    (FOLDER / "cache").mkdir(parents=True)
    (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (FOLDER / "cache/kernels").symlink_to(kernels)
    os.environ["ODDSPOT_CACHE"] = str(FOLDER / "cache")
    os.chdir(FOLDER)
    save = torch.save
    torch.save = lambda content, file: save(rounded(content), file)
    timm.create_model = partial(timm.create_model, **DINOV2)

    rng = np.random.default_rng(0)
    write_dataset(Path("data/boxes"), ["red", "green"], 10, rng)
    write_dataset(Path("data/blue"), ["blue"], 4, rng)
    write_dataset(Path("data/white"), ["white"], 4, rng)  # for the tests to teach
    shutil.copy(read_scenes("test", 6)[0].path, "data/scene.png")

    run_until_second_step(STOPPED)  # first, or the proposals would come from the cache
    for command in COMMANDS.values():
        run(command)
    folders = sorted(path.parent for path in Path("runs").rglob("checkpoint.pt"))
    expected = {
        "folder": str(FOLDER),
        "dinov2": DINOV2,
        "commands": COMMANDS | {"stopped/task1": STOPPED},
        "all_detections": {str(run): detections(run, min_score=0) for run in folders},
        "default_detections": {str(run): detections(run) for run in folders},
    }
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for name in ("expected.json", "data", "runs"):
            tar.add(name, filter=packed)
    shutil.rmtree(FOLDER)  # no test may pass because the paths in the checkpoints still exist


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
