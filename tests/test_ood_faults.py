"""`main_ood.py` on a user's files: it loses none, and never scores what it has learnt."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import main_ood
from datasets.custom.ood import open_ood_benchmark
from datasets.ood import OodDataConfig
from engine.checkpoint import load_ood_checkpoint
from engine.ood.image_sets import read_for_evaluation, read_image_sets
from tests.conftest import error_of, ood, read
from tests.ood_helpers import files_naming, without_figures  # noqa: F401
from util.errors import UserError

ONE_STEP = ["--preset=tiny", "--short-side=48", "--steps=1", "--batch-size=2"]


def write_image(path, seed):
    """A BMP of smooth random colours, so that another seed gives a file of the same size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 255, (9, 12, 3), np.uint8)
    Image.fromarray(coarse).resize((96, 72), Image.Resampling.BICUBIC).save(path)


def size_of(path):
    with Image.open(path) as image:
        return {"width": image.width, "height": image.height}


def write_set(folder, seeds, name="cat"):
    for seed in seeds:
        write_image(folder / f"{seed}.bmp", seed)
    return write_annotations(folder, name)


def write_annotations(folder, name, **other_names):
    """Gives each image one box of the class `name`, or of the class that its stem is given."""
    files = sorted(path for path in folder.iterdir() if path.suffix != ".json")
    names = [other_names.get(path.stem, name) for path in files]
    categories = sorted(set(names))
    content = {
        "images": [
            {"id": n, "file_name": path.name, **size_of(path)} for n, path in enumerate(files)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(categories)],
        "annotations": [
            {"id": n, "image_id": n, "category_id": categories.index(name), "bbox": [9, 9, 40, 40]}
            for n, name in enumerate(names)
        ],
    }
    (folder / "_annotations.coco.json").write_text(json.dumps(content))
    return folder / "_annotations.coco.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory, private_cache):
    """A folder with a dataset, an OOD set, and a run on both."""
    home = tmp_path_factory.mktemp("home")
    write_set(home / "pets/train", range(10))
    write_set(home / "pets/test", range(10, 13))
    others = write_set(home / "others", range(20, 23), "fox")
    ood("--benchmark", home / "pets", "--ood-sets", others, *ONE_STEP, "--output", home / "run")
    return home


@pytest.fixture
def home(original, tmp_path):
    """A copy, with the flags that repeat its run."""
    home = shutil.copytree(original, tmp_path / "home")
    others = home / "others/_annotations.coco.json"
    data = ["--benchmark", home / "pets", "--ood-sets", others]
    return home, [*data, *ONE_STEP, "--output", home / "run"]


def stems(images):
    return sorted(sample.path.stem for sample in images.samples)


# Our outputs


@pytest.mark.parametrize(
    "name",
    ["config.json", "detections.json", "exemplars.txt", "figures/a.png", "stages/notes.txt"]
    + ["detections-coco.json", "class_vectors.npz"],
)
@pytest.mark.parametrize("benchmark", ["scenes", "scenes-6+4"])
def test_a_users_file_in_the_output_folder_is_refused(
    benchmark, name, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    flags = ["--benchmark", benchmark, "--max-images=8", "--output=."]
    assert name.split("/")[0] in error_of(capsys, main_ood.main, *flags)
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.parametrize("name", ["results-ood.md", "figures/roc.png"])
def test_the_tables_replace_no_file_of_the_users(ood_runs, name, tmp_path, capsys):
    root = shutil.copytree(ood_runs, tmp_path / "runs")
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text("notes")
    assert name.split("/")[0] in error_of(capsys, main_ood.main, "--eval", "--output", root)
    assert (root / name).read_text() == "notes"


def test_a_run_stores_no_absolute_path(original):
    assert not files_naming(original / "run", original)


# An image is known by its pixels


def test_a_moved_run_is_neither_trained_nor_evaluated_again(home, capsys):
    home, flags = home
    ood(*flags)
    assert "already trained" in capsys.readouterr().out
    ood("--eval", *flags)
    assert not list(home.glob("run/eval-*"))


@pytest.mark.parametrize("image", ["pets/test/10.bmp", "others/20.bmp"])
def test_replaced_test_pixels_give_a_new_evaluation(home, image):
    home, flags = home
    before = read(home / "run/metrics.json")
    write_image(home / image, 99)
    ood(*flags)
    assert len(list(home.glob("run/eval-*/metrics.json"))) == 1
    assert read(home / "run/metrics.json") == before


@pytest.mark.parametrize("part", [0, 1], ids=["trained", "held out"])
def test_replaced_training_pixels_conflict(home, capsys, part):
    home, flags = home
    parts = open_ood_benchmark(OodDataConfig(benchmark=str(home / "pets"))).training()
    write_image(parts[part][0].path, 99)
    assert "other pixels" in error_of(capsys, main_ood.main, *flags)


def test_an_ood_set_loses_its_in_distribution_images(home, capsys):
    home, _ = home
    shutil.copy(home / "pets/train/0.bmp", home / "others/same.bmp")
    shutil.copy(home / "pets/test/10.bmp", home / "others/of_test.bmp")
    Image.open(home / "pets/train/1.bmp").resize((128, 96)).save(home / "others/resaved.jpg")
    write_image(home / "others/labelled.bmp", 30)
    others = write_annotations(home / "others", "fox", labelled="cat")
    data = OodDataConfig(benchmark=str(home / "pets"), ood_sets=(str(others),))
    benchmark = open_ood_benchmark(data)
    before_training = read_image_sets(benchmark, sum(benchmark.training(), []), None)
    printed = capsys.readouterr().out
    assert "copies of ID images: 3" in printed and "a box of an ID class: 1" in printed
    afterwards = read_for_evaluation(data, load_ood_checkpoint(home / "run"), downloading=False)
    for sets in (before_training, afterwards):
        assert [stems(images) for images in sets.ood.values()] == [["20", "21", "22"]]


def test_an_ood_set_of_training_images_alone_is_refused_before_training(home, capsys):
    home, flags = home
    copies = write_annotations(shutil.copytree(home / "pets/train", home / "copies"), "fox")
    flags += ["--ood-sets", copies, "--output", home / "new"]
    assert "every image of the OOD set" in error_of(capsys, main_ood.main, *flags)
    assert not (home / "new").exists()


def test_another_dataset_is_all_test_images_but_those_that_were_trained_on(home):
    home, _ = home
    checkpoint = load_ood_checkpoint(home / "run")
    trained, _ = open_ood_benchmark(OodDataConfig(benchmark=str(home / "pets"))).training()
    seed = int(trained[0].path.stem)

    def test_images(folder, seeds):
        write_set(home / folder, seeds)
        data = OodDataConfig(benchmark=str(home / folder))
        return stems(read_for_evaluation(data, checkpoint, downloading=False).test)

    assert test_images("new", [seed, *range(40, 50)]) == [str(n) for n in range(40, 50)]
    with pytest.raises(UserError, match="trained on every image"):
        read_for_evaluation(
            OodDataConfig(benchmark=str(write_set(home / "old", [seed]).parent)), checkpoint, False
        )


# What is said first


def test_a_missing_ood_set_is_said_before_training(original, tmp_path, capsys, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("engine.ood.train.fit", stop)
    with pytest.raises(SystemExit):
        ood("--benchmark", original / "pets", *ONE_STEP, "--output", tmp_path)
    assert "there is no OOD set" in capsys.readouterr().out


def test_a_damaged_ood_image_is_named_before_training(home, capsys):
    home, flags = home
    (home / "others/21.bmp").write_bytes((home / "others/21.bmp").read_bytes()[:99])
    assert "21.bmp" in error_of(capsys, main_ood.main, *flags, "--output", home / "new")
    assert not (home / "new").exists()
