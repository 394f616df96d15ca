"""An image is known by its content, and its copies stay on one side of a split."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from datasets.custom.dataset import CustomDataset
from datasets.custom.ood import open_ood_benchmark
from datasets.ood import OodDataConfig
from tests.conftest import voc_xml
from tests.custom_data import counted, photograph, write, write_coco
from util import fingerprint, near_copies
from util.files import digest, file_digest
from util.fingerprint import content_digests, find_copies, link_images

BOX = (40, 30, 90, 70)


def save(image, path, boxes=(BOX,)):
    """Writes an image, with a VOC file beside it."""
    write(path.with_suffix(".xml"), voc_xml([("dog", box) for box in boxes], image.size))
    image.save(path)
    return path


def augmented(image, rng):
    """Returns what Roboflow's usual steps make of an image."""
    image = image.rotate(90 * rng.integers(4), expand=True)
    image = ImageOps.mirror(image) if rng.random() < 0.5 else image
    cut = rng.uniform(0, 0.2)
    corner = rng.uniform(0, cut, 2)
    window = np.r_[corner, corner + 1 - cut] * (image.size * 2)
    image = image.resize((160, 160), Image.Resampling.BILINEAR, tuple(window))
    image = image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
    pixels = np.array(ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2)))
    pixels[rng.random(pixels.shape[:2]) < 0.01] = 255
    return Image.fromarray(pixels)


def with_disc(image, x, y, radius=9):
    image = image.copy()
    ImageDraw.Draw(image).circle((x, y), radius, "white")
    return image


def sources(samples):
    """Returns what the images were made from: the part of their names after the dash."""
    return {sample.id.split("-")[1] for sample in samples}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, which trusts the stamps of files that were written just now."""
    monkeypatch.setenv("ODDSPOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "CLOCK_TICK_NS", 0)
    return tmp_path / "cache"


def test_a_later_start_reads_no_image_and_the_cache_stays_few_files(tmp_path, cache, monkeypatch):
    paths = [
        save(photograph(n // 2), tmp_path / f"{n}.{'png' if n % 2 else 'jpg'}") for n in range(6)
    ]
    for path in paths:
        assert content_digests([path]) == [file_digest(path)[:16]]
    links = link_images(paths)
    assert {frozenset(link[:2]) for link in links} == {frozenset((n, n + 1)) for n in (0, 2, 4)}
    assert len([path for path in cache.rglob("*") if path.is_file()]) == 3
    for name in ("file_digest", "opened"):
        monkeypatch.delattr(fingerprint, name)
    assert link_images(paths) == links and len(link_images(paths[:4])) == 2


def test_new_pixels_show_even_at_the_same_size_and_time(tmp_path, cache, monkeypatch):
    path = save(photograph(0), tmp_path / "a.bmp")
    before, status = content_digests([path]), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        photograph(1).save(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert content_digests([path]) != before


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, cache, monkeypatch):
    paths = [save(photograph(0), tmp_path / name) for name in ("a.png", "b.jpg")]
    links = link_images(paths)
    for file in cache.rglob("*.*"):
        os.truncate(file, 20)
    assert link_images(paths) == links != []
    monkeypatch.setenv("ODDSPOT_CACHE", str(paths[0] / "cache"))  # under a file
    assert link_images(paths) == links


def test_copies_are_found_and_other_images_of_the_scene_are_not(tmp_path):
    scene = photograph(0)
    image = with_disc(scene, 60, 50)
    copies = [
        image.resize((150, 150)),
        ImageOps.flip(image).rotate(90, expand=True),
        ImageEnhance.Brightness(image).enhance(0.7),
        image.resize(image.size, box=(10, 12, 170, 132)).rotate(8, Image.Resampling.BILINEAR),
    ]
    others = [scene, with_disc(scene, 120, 90), photograph(1), Image.new("RGB", (9, 9))]
    paths = [save(made, tmp_path / f"{n}.jpg") for n, made in enumerate(copies + others)]
    originals = [save(photograph(2), tmp_path / "a.png"), save(image, tmp_path / "b.png")]
    assert find_copies(paths, originals) == dict.fromkeys(paths[:4], originals[1])


def test_plain_shapes_in_other_places_or_colours_are_no_copies(tmp_path):
    def shapes(name, shift, colour):
        image = Image.new("RGB", (128, 96), "grey")
        ImageDraw.Draw(image).rectangle((10 + shift, 10, 40 + shift, 30), colour)
        ImageDraw.Draw(image).ellipse((50 + shift, 40, 80 + shift, 70), colour)
        return save(image, tmp_path / name)

    paths = [shapes("a.png", 12, "blue"), shapes("b.png", 0, "black"), shapes("c.bmp", 0, "blue")]
    assert list(find_copies(paths, [shapes("d.png", 0, "blue")])) == [paths[2]]


def test_a_search_through_many_leaves_finds_the_copies(monkeypatch):
    monkeypatch.setattr(near_copies, "LEAF_SIZE", 64)
    rng = np.random.default_rng(0)
    images = [photograph(n) for n in range(30)]
    images += [augmented(image, rng) for image in images]
    thumbnails = np.array([image.convert("L").resize((64, 64)) for image in images])
    matches = near_copies.match_within(thumbnails)
    assert all(match.second == match.first + 30 for match in matches) and len(matches) >= 27


def test_augmented_copies_stay_on_one_side_whatever_their_names(tmp_path):
    rng = np.random.default_rng(0)
    for number in rng.permutation(45).tolist():
        save(augmented(photograph(number % 15), rng), tmp_path / f"{number}-{number % 15}.jpg")
    dataset = CustomDataset(tmp_path)
    assert len(dataset.splits["test"]) == 9 and counted(dataset, "one side")[0] == 30
    assert sources(dataset.splits["test"]).isdisjoint(sources(dataset.splits["train"]))
    trained, held_out = open_ood_benchmark(OodDataConfig(benchmark=str(tmp_path))).training()
    assert 3 <= len(held_out) <= 6 and sources(held_out).isdisjoint(sources(trained))


def test_roboflows_names_join_copies_that_the_pixels_do_not(tmp_path):
    for number in range(15):
        save(photograph(number), tmp_path / f"p-{number % 5}-jpg.rf.{number:032x}.jpg")
    splits = CustomDataset(tmp_path).splits
    assert len(splits["test"]) == 3 and len(sources(splits["test"])) == 1


def test_each_videos_frames_stay_on_one_side(tmp_path):
    for video in range(4):
        scene = photograph(video, (260, 144))
        for frame in range(8):  # odd videos pan, and in even ones an object moves
            left = 6 * frame * (video % 2)
            image = with_disc(scene, 70 + 4 * frame * (1 - video % 2), 60)
            save(image.crop((left, 0, left + 192, 144)), tmp_path / f"{frame}-{video}.png")
    splits = CustomDataset(tmp_path).splits
    assert len(splits["test"]) == 8 and len(sources(splits["test"])) == 1


def test_one_video_is_cut_into_stretches_and_says_so(tmp_path):
    for frame in range(30):
        save(with_disc(photograph(0), 20 + 5 * frame, 60), tmp_path / f"{frame}.png")
    dataset = CustomDataset(tmp_path)
    frames = sorted(int(sample.id) for sample in dataset.splits["test"])
    assert 3 <= len(frames) <= 9 and np.count_nonzero(np.diff(frames) > 1) <= 1
    assert "optimistic" in counted(dataset, "resemble")[1]


def test_distinct_images_of_one_scene_are_split_by_id(tmp_path):
    ids = [str(number) for number in range(20)]
    for number, name in enumerate(ids):
        image = with_disc(photograph(0), 30 + number % 5 * 32, 25 + number // 5 * 30)
        save(image, tmp_path / f"{name}.jpg")
    expected = set(sorted(ids, key=lambda name: digest([name]))[:4])
    assert {sample.id for sample in CustomDataset(tmp_path).splits["test"]} == expected


def test_an_earlier_versions_split_keeps_its_training_images_and_scores_no_copy(tmp_path):
    ids = sorted(map(str, range(10)), key=lambda name: digest([name]))
    for name, seed in zip(ids, [2, *range(1, 10)], strict=True):
        save(photograph(seed), tmp_path / f"{name}.{'jpg' if name == ids[0] else 'png'}")
    splits = CustomDataset(tmp_path, split_by_id=True).splits
    assert [sample.id for sample in splits["train"]] == sorted(ids[2:])
    assert [sample.id for sample in splits["test"]] == [ids[1]]


def test_copies_in_a_given_test_split_are_left_out_and_counted(tmp_path):
    for number in range(4):
        save(photograph(number), tmp_path / f"train/{number}.png")
    shutil.copy(tmp_path / "train/0.png", save(photograph(9), tmp_path / "test/same.png"))
    save(ImageOps.mirror(photograph(1)), tmp_path / "test/mirrored.jpg", [(103, 30, 153, 70)])
    save(photograph(2), tmp_path / "test/tiny_object.jpg", [(5, 5, 8, 8)])  # as on a circuit board
    save(photograph(5), tmp_path / "test/new.jpg")
    dataset = CustomDataset(tmp_path)
    assert [sample.id for sample in dataset.splits["test"]] == ["new", "tiny_object"]
    assert (counted(dataset, "copies")[0], counted(dataset, "resemble")[0]) == (2, 1)


def test_a_dataset_opens_without_its_images(tmp_path):
    path = write_coco(tmp_path / "a.json")
    expected = [sample.id for sample in CustomDataset(path).splits["test"]]
    for image in tmp_path.glob("*.jpg"):
        image.unlink()
    assert [sample.id for sample in CustomDataset(path).splits["test"]] == expected
