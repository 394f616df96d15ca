"""Names a dataset's left-out classes on the real discovery page, in a browser, as a person would.

The true labels stand in for the person's eyes: a crop shows the object that its box overlaps by IoU
0.5. The person sees the sidebar's samples and the first 120 crops of an open list, types each name
once, and corrects no box. Every click counts, the one on Save too. It needs Playwright, and
Chromium or Chrome on the PATH.

example:
  python -m benchmarks.name_groups found --benchmark aquarium.yaml
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Browser, Locator, Page, sync_playwright

from datasets.custom.dataset import CustomDataset
from engine.discovery.page import PAGE
from util.boxes import iou
from util.config import Parser
from util.errors import UserError, one_line_errors
from util.files import file_digest
from util.structures import Array

SEED_CLICKS = 2  # for the first examples: the ranking that they start is the faster way to more
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def chromium() -> Iterator[Browser]:
    """Yields a headless browser."""
    if not CHROMIUM:
        raise UserError("there is no chromium or google-chrome on the PATH; install one")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


def true_names(data: dict[str, Any], dataset: CustomDataset) -> Array:
    """Returns the class that each of the page's crops shows, or "" for none."""
    by_digest = {file_digest(sample.path)[:16]: sample for sample in dataset.splits["train"]}
    samples = [by_digest.get(image["file_name"].split(".")[-2]) for image in data["images"]]
    if not any(samples):
        raise UserError(f"the page shows none of {dataset.path}'s training images; check both")
    names = np.full(len(data["crops"]), "", object)
    for row, crop in enumerate(data["crops"]):
        if sample := samples[crop["image"]]:
            overlaps = iou(np.array(crop["box"]), sample.boxes)
            if overlaps.max(initial=0) >= 0.5:
                names[row] = dataset.classes.name(sample.labels[overlaps.argmax()])
    return names


def best_move(gains: Array, selected: Array, clicks: int) -> tuple[int, ...]:
    """Returns the move that gains most for each click, or () if none gains.

    `gains` is 1 for a right crop and -1 for a wrong one. A move is one position to toggle, or the
    first and last positions of a range. With nothing selected, a range from the top is one click.
    """
    best: tuple[float, tuple[int, ...]] = (0, ())
    mistakes = np.flatnonzero(selected != (gains > 0)).tolist()
    if mistakes:
        best = (1, (mistakes[0],))
    totals = np.concatenate([[0], np.cumsum(gains * ~selected)])
    missing = [position for position in mistakes if not selected[position]]
    for first in missing if selected.any() else [0, *missing]:
        cost = 1 if first == 0 and not selected.any() else 2
        for last in missing:
            gain = (totals[last + 1] - totals[first]) / cost
            if last > first and cost <= clicks and gain > best[0]:
                best = (gain, (first, last))
    return best[1]


class User:
    """Works on an open page, and counts its clicks."""

    def __init__(self, page: Page, truth: Array) -> None:
        self.page, self.truth, self.clicks = page, truth, 0

    def click(self, target: Locator, shift: bool = False) -> None:
        target.click(modifiers=["Shift"] if shift else [])
        self.clicks += 1

    def shows(self, crops: Locator, name: str) -> Array:
        """Returns whether each of these crops shows the class."""
        ids = crops.evaluate_all("nodes => nodes.slice(0, 120).map(node => +node.dataset.id)")
        return np.asarray(self.truth[ids] == name, bool)

    def select(self, name: str, clicks: int) -> bool:
        """Selects crops of the class in at most this many clicks, and returns whether it did."""
        crops, limit = self.page.locator(".crop"), self.clicks + clicks
        gains = np.where(self.shows(crops, name), 1, -1)
        selected = np.zeros(len(gains), bool)
        while self.clicks < limit and (move := best_move(gains, selected, limit - self.clicks)):
            first, last = move[0], move[-1]
            if first == last or first > 0 or selected.any():
                self.click(crops.nth(first))
            if first == last:
                selected[first] ^= True
            else:
                self.click(crops.nth(last), shift=True)
                selected[first : last + 1] = True
        return bool(selected.any())

    def gather(self, name: str, clicks: int) -> None:
        """Names a few crops of the class, and then adds more from the page's rankings."""
        limit = self.clicks + clicks
        groups = self.page.locator("nav button:has(.samples)").all()
        matches = [self.shows(group.locator(".thumbnail"), name).sum() for group in groups]
        lists = [groups[int(np.argmax(matches))]] if any(matches) else []
        for kind in ("ungrouped", "hidden", "suspects"):
            lists += self.page.locator(f"nav [data-kind={kind}]").all()
        for button in lists[: max(clicks - SEED_CLICKS - 1, 0)]:
            self.click(button)
            if self.select(name, SEED_CLICKS):
                break
        else:
            return
        self.page.locator("#name").fill(name)  # typing reaches this field without a click
        self.page.keyboard.press("Enter")

        add = self.page.locator("#classes .suggested")
        for share in (2, 1):  # two rounds, with a click to add and one to rank again between them
            if not self.select(name, (limit - self.clicks) // share - 1):
                return
            self.click(add)
            if limit - self.clicks < 3:
                return
            self.click(self.page.locator("#rank"))


def name_groups(page: Page, dataset: CustomDataset, clicks: int, saved: Path) -> int:
    """Gathers the classes after the first task's, saves the file, and returns the clicks made."""
    data = json.loads(page.locator("#data").text_content() or "")
    user = User(page, true_names(data, dataset))
    names = dataset.classes.names[dataset.classes.known(1) :]
    for index, name in enumerate(names):
        user.gather(name, (clicks - 1 - user.clicks) // (len(names) - index))
    if page.locator("#save").is_disabled():
        raise UserError("no crop that was seen shows a left-out class; there is nothing to teach")
    with page.expect_download() as download:
        user.click(page.locator("#save"))
    download.value.save_as(saved)

    edits = json.loads(saved.read_text("utf-8"))["discovery"]["edits"]
    for name in names:
        rows = [int(row) for row, edit in edits.items() if edit["name"] == name]
        right, offered = (user.truth[rows] == name).sum(), (user.truth == name).sum()
        print(f"{name}: named {len(rows)} crops, {right} rightly; the page has {offered}")
    return user.clicks


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__, "DIR")
    parser.add_argument("folder", type=Path, metavar="DIR", help="predict.py --discover's output")
    parser.add_argument("--benchmark", type=Path, required=True, metavar="YAML")
    parser.add_argument("--clicks", type=int, default=40, metavar="N", help="default: 40")
    args = parser.parse_args(argv)
    if not (args.folder / PAGE).exists():
        raise UserError(f"{args.folder} has no {PAGE}; run predict.py --discover first")
    dataset, saved = CustomDataset(args.benchmark), args.folder / "named.json"
    if saved.exists():
        raise UserError(f"{saved} exists, and may be a person's work; move or delete it")
    with chromium() as browser:
        page = browser.new_page()
        page.goto((args.folder / PAGE).absolute().as_uri())
        clicks = name_groups(page, dataset, args.clicks, saved)
    print(f"{clicks} clicks: {saved}")


if __name__ == "__main__":
    main()
