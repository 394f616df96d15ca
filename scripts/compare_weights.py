"""Tell whether two checkouts train the same weights, to the bit. A refactoring must.

Each recipe takes three seeded steps of every stage on a few synthetic images, on one CPU thread.
The exit status is 1 if any weight differs.

example:
  git worktree add /tmp/before HEAD
  python scripts/compare_weights.py /tmp/before . --keep /tmp/before-weights --recipes o1o sr_vae
"""

import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

COMMON = "--max-images=8 --max-steps=3 --batch-size=4 --warmup=0 --device=cpu --precision=fp32"
OPEN_WORLD = "main_open_world --benchmark=scenes --short-side=56"
RECIPES = {
    "o1o": f"{OPEN_WORLD} --pseudo-score=0.1 --output=o1o",
    "task2": f"{OPEN_WORLD} --checkpoint=o1o/task1 --output=task2",
    "teach": f"{OPEN_WORLD} --checkpoint=o1o/task1 --teach=lesson/objects.json --output=teach",
    "prob": f"{OPEN_WORLD} --method=prob --cue=none --output=prob",
    "laptop": f"{OPEN_WORLD} --preset=laptop --backbone-weights=none --output=laptop",
    "sr_vae": "main_ood --benchmark=scenes --output=sr_vae",
    "vos": "main_ood --benchmark=scenes --method=vos --queue=2 --output=vos",
    "plain": "main_ood --benchmark=scenes --method=plain --output=plain",
    "iod": "main_ood --benchmark=scenes-6+4 --warp-every=1 --output=iod",
    "oca": "main_ood --benchmark=scenes-open-vocabulary --output=oca",
}
STARTS_FROM = {"task2": "o1o", "teach": "o1o"}


def write_lesson(folder: Path) -> None:
    """Writes a COCO dataset of four noise images, each with a red square."""
    folder.mkdir(exist_ok=True)
    rng, images, annotations = np.random.default_rng(0), [], []
    for index in range(4):
        pixels = rng.integers(0, 255, (64, 64, 3), np.uint8)
        x, y = rng.integers(0, 40, 2).tolist()
        pixels[y : y + 24, x : x + 24] = (255, 0, 0)
        Image.fromarray(pixels).save(folder / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": 64, "height": 64})
        annotations.append(
            {"id": index, "image_id": index, "category_id": 1, "bbox": [x, y, 24, 24]}
        )
    categories = [{"id": 1, "name": "square"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "objects.json").write_text(json.dumps(content))


def use_private_cache(cache: Path) -> None:
    """Keeps one checkout from reading the other's proposals. Only compiled kernels are shared."""
    from util.files import cache_folder

    if not cache.exists():
        kernels = cache_folder() / "kernels"
        kernels.mkdir(parents=True, exist_ok=True)
        cache.mkdir()
        (cache / "kernels").symlink_to(kernels)
    os.environ["ODDSPOT_CACHE"] = str(cache)


def train(checkout: Path, folder: Path, names: list[str]) -> None:
    """Runs the recipes with the checkout's code, and writes each one's weights to `<name>.npz`."""
    os.environ["OMP_NUM_THREADS"] = "1"
    os.chdir(folder)
    sys.path[0] = str(checkout)  # in place of scripts/, whose tabulate.py would hide the package
    import torch

    from models import dinov2

    use_private_cache(folder / "cache")
    dinov2.SIZES = {"small": (384, 2, 6)}  # two of its twelve blocks
    write_lesson(Path("lesson"))
    for name in names:
        program, *flags = f"{RECIPES[name]} {COMMON}".split()
        with Path(f"{name}.log").open("w") as log, redirect_stdout(log):
            import_module(program).main(flags)
        weights = {
            f"{path.parent}:{key}": tensor.numpy()
            for path in Path(name).rglob("checkpoint.pt")
            for key, tensor in torch.load(path, weights_only=True)["model"].items()
        }
        np.savez(f"{name}.npz", **weights)


def train_missing(checkout: Path, folder: Path, names: list[str]) -> None:
    """Trains the recipes that the folder lacks, in a process that imports this checkout alone."""
    needed = {*names, *(STARTS_FROM.get(name, name) for name in names)}
    missing = [name for name in RECIPES if name in needed and not (folder / f"{name}.npz").exists()]
    if missing:
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(train, checkout.resolve(), folder.resolve(), missing).result()


def difference(first_file: Path, second_file: Path) -> str | None:
    """Describes how two files of weights differ, or returns None if they do not."""
    first, second = dict(np.load(first_file)), dict(np.load(second_file))
    first_shapes = {(key, array.shape) for key, array in first.items()}
    second_shapes = {(key, array.shape) for key, array in second.items()}
    if unmatched := sorted(first_shapes ^ second_shapes):
        return f"{len(unmatched)} keys or shapes are in one checkout alone, such as {unmatched[0]}"
    gaps = {
        key: np.abs(first[key].astype(float) - second[key]).max()
        for key in first
        if first[key].tobytes() != second[key].tobytes()
    }
    if not gaps:
        return None
    worst = max(gaps, key=gaps.__getitem__)
    return f"{len(gaps)} of {len(first)} tensors differ, by up to {gaps[worst]:.2g} in {worst}"


def get_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=Path, help="a checkout of this repository")
    parser.add_argument("second", type=Path, help="another one")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--keep", type=Path, help="keep and reuse the first's results here")
    return parser


def main() -> None:
    args = get_parser().parse_args()
    for checkout in (args.first, args.second):
        if not (checkout / "main_open_world.py").exists():
            sys.exit(f"error: {checkout} holds no main_open_world.py; pass a checkout's root")
    with TemporaryDirectory() as scratch:
        first, second = args.keep or Path(scratch, "first"), Path(scratch, "second")
        train_missing(args.first, first, args.recipes)
        train_missing(args.second, second, args.recipes)
        differences = {
            name: difference(first / f"{name}.npz", second / f"{name}.npz") for name in args.recipes
        }
    for name, found in differences.items():
        print(f"{name}: {found or 'identical'}")
    sys.exit(any(differences.values()))


if __name__ == "__main__":
    main()
