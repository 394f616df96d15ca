"""Clustering the unknown objects, and the page where a person names them."""

import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from datasets.custom.dataset import CustomDataset
from datasets.scenes.cache import read_scenes
from engine.deploy import discover
from tests.conftest import read
from util.arrays import unit
from util.images import read_image

HOSTILE = '<img src=x onerror="document.title=1"><!--<script>'


def looks_around(centres, count, rng):
    looks = np.repeat(centres, count, 0) + 0.04 * rng.normal(size=(len(centres) * count, 64))
    return looks / np.linalg.norm(looks, axis=1, keepdims=True)


@pytest.mark.parametrize("kinds", [1, 3])
def test_groups_are_pure_and_the_best_comes_first(kinds):
    looks = looks_around(np.eye(64)[:kinds], 12, np.random.default_rng(0))
    kind = np.repeat(np.arange(kinds), 12)
    groups, others = discover.group_by_looks(looks, 0.1 + 0.3 * kind, np.zeros(len(kind)))
    assert all(len(set(kind[rows])) == 1 for rows in groups) and len(others) < 6 * kinds
    assert list(dict.fromkeys(kind[rows[0]] for rows in groups)) == list(range(kinds))[::-1]


def test_whole_objects_are_grouped_apart_from_their_parts_and_come_first():
    looks = looks_around(np.eye(64)[:1], 12, np.random.default_rng(0))
    groups, _ = discover.group_by_looks(looks, np.ones(12), np.repeat([0.2, 0.8], [7, 5]))
    assert [sorted(rows) for rows in groups] == [[*range(7, 12)], [*range(7)]]


def test_discovery_keeps_the_best_objects_and_copes_with_none(tmp_path, monkeypatch):
    monkeypatch.setattr(discover, "MOST_OBJECTS", 2)
    discovery, boxes = discover.Discovery(), np.tile([0.0, 0, 9, 9], (3, 1))
    assert discovery.write(tmp_path, ()) == 0
    discovery.add(
        tmp_path, Image.new("RGB", (9, 9)), boxes, np.array([0.5, 0.2, 0.9]), np.eye(3), np.ones(3)
    )
    discovery.write(tmp_path, ())
    assert [item["score"] for item in read(tmp_path / discover.GROUPS)["annotations"]] == [0.9, 0.5]


def test_the_page_from_opening_it_to_the_saved_file(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome on the PATH")
    discovery, picture = discover.Discovery(), read_image(read_scenes("test", 1)[0].path)
    looks = looks_around(np.eye(64)[:4], 5, np.random.default_rng(0))
    for row, look in enumerate(looks):
        picture.save(path := tmp_path / f"{HOSTILE}{row}.png")
        box = np.array([[row, 2, 60, 70.0]])
        discovery.add(path, picture, box, np.array([0.9 - row // 5 / 5]), look[None], [1])
    assert discovery.write(tmp_path, (f"</script>{HOSTILE}",)) == 4

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / discover.PAGE).as_uri())
        groups = page.locator("section")
        assert groups.count() == 4 and page.locator("#save").is_disabled()
        groups.nth(0).locator("input").fill("  Bolt ")
        dropped = groups.nth(0).locator(".crop").first
        dropped.click()
        groups.nth(1).locator("input").fill(HOSTILE)
        groups.nth(2).locator("select").select_option("group-1")
        assert (
            groups.count() == 3 and groups.nth(0).locator(".count").inner_text() == "9 of 10 kept"
        )
        with page.expect_download() as download:
            page.locator("#save").click()
        download.value.save_as(tmp_path / "elsewhere/named.json")
        assert page.title() == "Unknown objects" and not errors and len(requests) == 1
        dropped = dropped.get_attribute("title")

    dataset = CustomDataset(tmp_path / "elsewhere/named.json", needs_test=False)
    assert dataset.classes.names == ("Bolt", HOSTILE)
    saved = {int(s.boxes[0, 0]): (s.labels[0], str(s.path)) for s in dataset.splits["train"]}
    expected = {row: (row // 5 % 2, str(tmp_path / f"{HOSTILE}{row}.png")) for row in range(15)}
    assert saved == {row: own for row, own in expected.items() if own[1] != dropped}


def test_a_large_group_outranks_four_patches_that_look_whole():
    rng, is_cell = np.random.default_rng(0), np.arange(404) >= 204
    looks = unit(np.eye(40)[np.r_[[0] * 4, rng.integers(2, 40, 200), [1] * 200]] + 0.01)
    scores, wholeness = np.where(is_cell, 0.72, 0.6), 0.8 * (np.arange(404) < 4)
    assert is_cell[discover.group_by_looks(looks, scores, wholeness)[0][0]].all()
