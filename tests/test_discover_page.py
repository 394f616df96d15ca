"""The discovery page in a browser, opened from the disk as a user opens it."""

import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.name_groups import CHROMIUM, best_move, chromium, name_groups
from datasets.custom.dataset import CustomDataset
from engine.discovery.collect import Discovery
from engine.discovery.page import PAGE
from tests.discovery import BOXES, SIZE, discover, kind_at, kinds_in, scene
from util.boxes import xyxy_to_xywh
from util.structures import Detections

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium or Chrome on the PATH")
VIEWPORT = {"width": 1100, "height": 520}  # small, because painting is most of the cost
MARKUP = '</script><img src=x onerror="document.title=1"><!--<script>'


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("discovery")
    return discover(root / "found #1 é", root / "photos", checkpoint=root / "my runs/task1")


@pytest.fixture(scope="module")
def tab():
    """One tab for all the tests, because starting one costs more than most of them."""
    with chromium() as browser:
        page = browser.new_context(viewport=VIEWPORT).new_page()
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield page


class Session:
    """What a user does on the page, in a few words."""

    def __init__(self, page, folder):
        self.page, self.folder, self.crops = page, folder, page.locator(".crop")

    def open(self, folder):
        self.folder = folder
        self.page.goto((folder / PAGE).as_uri())

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def click(self, selector):
        self.page.locator(selector).dispatch_event("click")  # a real click waits for two frames

    def show(self, title):
        self.click(f"nav button:has(.text:text-is({json.dumps(title, ensure_ascii=False)}))")

    def name(self, text, group=None):
        if group:
            self.show(f"Group {group}")
        self.page.locator("#name").fill(text)
        self.press("Enter")

    def text(self, selector):
        return self.page.locator(selector).inner_text()

    def selected(self):
        states = self.crops.evaluate_all("nodes => nodes.map(node => node.ariaSelected)")
        return [position for position, state in enumerate(states) if state == "true"]

    def drag(self, start, end):
        """Drags between two points of the open image."""
        to_screen = """([x, y]) => {
            const point = new DOMPoint(x, y).matrixTransform(canvas.getScreenCTM());
            return [point.x, point.y];
        }"""
        start, end = (self.page.evaluate(to_screen, point) for point in (start, end))
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end)
        self.page.mouse.up()

    def save(self):
        with self.page.expect_download() as download:
            self.click("#save")
        self.file_name = download.value.suggested_filename
        self.file = download.value.path()
        self.press("Escape")
        return json.loads(self.file.read_text("utf-8"))

    def saved_kinds(self):
        """Saves, and counts each (name, the kind of object that its box really lies on)."""
        saved = self.save()
        files = {image["id"]: image["file_name"] for image in saved["images"]}
        names = {category["id"]: category["name"] for category in saved["categories"]}
        return Counter(
            (
                names.get(item.get("category_id"), "rejected"),
                kind_at(self.folder, files[item["image_id"]], item["bbox"]),
            )
            for item in saved["annotations"] + saved["rejected"]
        )

    def upload(self, content):
        file = {"name": "work.json", "mimeType": "application/json", "buffer": content.encode()}
        self.page.locator("#file").set_input_files(file)
        expect(self.page.locator("#file")).to_have_value("")


@pytest.fixture
def user(tab, found):
    """A user on a fresh page. The page must raise no error, and fetch nothing but its images."""
    errors, requests = [], []

    def on_error(error):
        errors.append(error)

    def on_request(request):
        requests.append(request.url)

    tab.on("pageerror", on_error)
    tab.on("request", on_request)
    session = Session(tab, found)
    session.open(found)
    yield session
    tab.remove_listener("pageerror", on_error)
    tab.remove_listener("request", on_request)
    tab.evaluate("""() => {
        localStorage.clear();
        sessionStorage.clear();
        Storage.prototype.setItem = () => {}; // or the page would store its work as it is left
    }""")
    assert not errors and all(url.startswith(("file:", "data:", "blob:")) for url in requests)


def test_work_and_its_history_survive_back_and_reload(user):
    user.name("apple", group=1)
    user.name("lemon", group=4)
    user.name("Lemon", group=2)
    expected = {("apple", "red"): 8, ("lemon", "yellow"): 8, ("lemon", "green"): 8}
    user.page.goto("about:blank")
    user.page.go_back()
    assert user.saved_kinds() == expected
    user.page.reload()
    assert user.saved_kinds() == expected
    user.press("Control+z")
    assert user.saved_kinds() == {("apple", "red"): 8, ("lemon", "yellow"): 8}
    user.press("Control+Shift+z")
    assert user.saved_kinds() == expected


def test_tab_and_down_after_typing_change_nothing_and_saving_says_so(user):
    user.name("apple", group=1)
    user.show("Group 2")
    user.page.locator("#name").fill("pear")
    user.press("Tab", "ArrowDown")
    assert user.saved_kinds() == {("apple", "red"): 8}
    assert "You typed “pear”" in user.page.locator("#left-out").text_content()


def test_merging_two_classes_takes_the_chosen_name_and_can_be_undone(user):
    user.name("apple", group=1)
    user.name("pear", group=2)
    user.show("apple")
    user.click("#rename")
    user.name("PEAR")
    assert user.text("#message") == "Merged “apple” into “pear”."
    user.click("#rename")
    user.name("Pear")
    assert user.saved_kinds() == {("Pear", "red"): 8, ("Pear", "green"): 8}
    user.press("Control+z", "Control+z")
    assert user.saved_kinds() == {("apple", "red"): 8, ("pear", "green"): 8}


def test_names_stay_text_and_each_has_one_spelling(user, tmp_path):
    user.open(discover(tmp_path, count=4, known=("Fish", MARKUP)))
    user.name(" Unknown ", group=1)
    assert "Choose another" in user.text("#message") and user.page.locator("#save").is_disabled()
    for group, name in enumerate(["caf\u00e9", " CAFE\u0301", "fish", MARKUP], 1):
        user.name(name, group)
    names = {"red": "café", "green": "café", "blue": "Fish", "yellow": MARKUP}
    assert user.saved_kinds() == {(name, kind): 4 for kind, name in names.items()}
    assert user.page.title() == "Unknown objects"


def test_selecting_by_pointer_splits_a_group_and_rejects(user):
    user.crops.nth(2).click(modifiers=["Shift"])
    assert user.selected() == [0, 1, 2]
    user.crops.nth(1).click()
    assert user.selected() == [0, 2]
    first, last = (user.crops.nth(position).bounding_box() for position in (4, 5))
    user.page.mouse.move(first["x"] + 9, first["y"] + 60)
    user.page.mouse.down()
    user.page.mouse.move(last["x"] + 9, last["y"] + 70)
    user.page.mouse.up()
    assert user.selected() == [0, 2, 4, 5]
    user.click("#invert")
    assert user.selected() == [1, 3, 6, 7]
    user.click("#reject")
    user.crops.first.click()
    user.name("cherry")
    user.name("apple", group=1)
    assert user.saved_kinds() == {("rejected", "red"): 4, ("cherry", "red"): 1, ("apple", "red"): 3}


def test_the_keyboard_alone_does_it_all(user):
    user.press("ArrowRight", " ", "Shift+ArrowRight", "Shift+ArrowRight", "Shift+ArrowLeft")
    assert user.selected() == [1, 2]
    user.press(*"ax1", "Enter")  # a letter goes to the name's field, where a digit is only a digit
    user.press("]", "]", "1", "Delete")  # in group 2: the focused crop, and then the next
    user.press("]", "Control+a", "1", "[", "End", "Delete")
    assert user.saved_kinds() == {
        ("ax1", "red"): 2,
        ("ax1", "green"): 1,
        ("rejected", "green"): 2,
        ("ax1", "blue"): 8,
    }
    user.show("Rejected")
    user.press("Control+i", "0")
    assert not user.save()["rejected"]


def test_naming_one_crop_ranks_its_kind_first_even_below_the_threshold(user):
    user.crops.first.click()
    user.name("apple")
    assert user.text("#title").startswith("More like apple")
    user.crops.nth(15).click(modifiers=["Shift"])
    user.click("#apply")  # the empty field stands for the class that is being gathered
    assert user.saved_kinds() == {("apple", "red"): 17}  # 8 displayed, 8 hidden and a "fish"

    user.show("Group 3")
    user.press(" ", "/")
    user.crops.nth(7).click(modifiers=["Shift"])
    user.name("berry")
    assert user.saved_kinds()["berry", "blue"] == 8


def test_ranking_again_puts_what_was_passed_over_last(user):
    user.press(" ")
    user.name("apple")
    passed = user.crops.first.get_attribute("data-id")
    user.press("ArrowRight", "1")
    user.click("#rank")
    assert user.crops.last.get_attribute("data-id") == passed


def test_the_known_detection_unlike_its_class_is_the_first_suspect(user):
    user.show("Suspect known")
    user.press(" ")
    user.name("apple")
    assert user.saved_kinds() == {("apple", "red"): 1}


def test_boxes_are_moved_resized_drawn_and_deleted_in_their_image(user):
    user.crops.first.dblclick()
    boxes = user.page.locator("#boxes g")
    assert boxes.count() == 5 and user.text("#image-name").endswith(".png")
    user.page.locator("#show-hidden").check()
    assert boxes.count() == 7
    user.drag((30, 30), (35, 40))
    user.drag((65, 70), (75, 75))  # the lower right handle
    user.name("apple")
    user.drag((300, 190), (250, 150))
    user.name("drawn")
    user.drag((220, 140), (240, 190))
    user.press("Delete")
    user.drag((100, 30), (100, 30))  # a click on the green square
    user.press("Delete")
    user.page.reload()
    saved = user.save()
    bboxes = [item["bbox"] for item in saved["annotations"] + saved["rejected"]]
    expected = [[15, 20, 60, 55], [250, 150, 50, 40], [80, 10, 50, 50]]
    np.testing.assert_allclose(bboxes, expected, atol=0.5)
    assert len(saved["rejected"]) == 1 and len(saved["images"]) == 1
    assert not user.page.locator("#missing").is_visible()
    user.press(*["Control+z"] * 8)
    assert user.page.locator("#save").is_disabled()


def test_boxes_are_edited_by_keyboard_and_stay_in_their_image(user):
    user.press("ArrowRight", "Enter")
    name = user.text("#image-name")
    user.press("ArrowRight", "+")
    assert user.text("#image-name") != name
    user.press("-", *["Shift+ArrowUp"] * 12, "Control+Shift+ArrowRight")
    user.name("apple")
    user.press("Control+b", "1", "Escape")
    moved, drawn = (item["bbox"] for item in user.save()["annotations"])
    assert moved[:2] == [10, 0] and moved[2] > 50 == moved[3] and drawn == [128, 80, 64, 40]
    assert user.text("#title") == "Group 1 · 7 crops"


def test_a_saved_file_opens_again_here_and_in_a_later_page(user, tmp_path):
    user.press("ArrowRight", "Delete", "Enter", "Shift+ArrowDown", "Control+b")
    user.name("drawn")
    user.press("Escape")
    user.name("pear", group=2)
    saved, kinds = user.save(), user.saved_kinds()
    user.name("berry", group=3)
    for broken in ("{", "[]", '{"images": [], "categories": [], "annotations": []}'):
        user.upload(broken)
        assert "Nothing was changed" in user.text("#message")
    user.upload(json.dumps(saved))
    assert user.save() == saved
    user.press("Control+z")
    assert user.saved_kinds()["berry", "blue"] == 8

    user.open(discover(tmp_path / "later", tmp_path / "photos", count=9))
    assert user.page.locator("#save").is_disabled()  # two pages never share their work
    user.upload(json.dumps(saved))
    assert user.saved_kinds() == kinds
    user.open(discover(tmp_path / "fewer", tmp_path / "photos", count=1))
    user.upload(json.dumps(saved))
    assert "in images that are not here" in user.text("#message")


def test_two_tabs_share_their_work(user):
    other = Session(user.page.context.new_page(), user.folder)
    other.open(user.folder)
    other.name("apple", group=1)
    expect(user.page.locator("#progress")).to_have_text("8 boxes in 1 class")
    other.page.close()
    user.name("pear", group=2)
    assert user.saved_kinds() == {("apple", "red"): 8, ("pear", "green"): 8}


def test_a_browser_that_keeps_nothing_gets_a_warning_even_after_saving(user):
    is_leaving_stopped = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    user.name("apple", group=1)
    assert not user.page.evaluate(is_leaving_stopped)
    user.page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    user.name("pear", group=2)
    assert len(user.save()["annotations"]) == 16
    assert user.page.locator("#warning").is_visible() and user.page.evaluate(is_leaving_stopped)
    user.page.once("dialog", lambda dialog: dialog.accept())


def test_the_closing_command_names_the_program_the_saved_file_and_the_checkpoint(user, found):
    user.name("apple", group=1)
    user.save()
    first_name = user.file_name
    user.name("fish", group=2)
    with user.page.expect_download() as download:
        user.press("Control+s")
    assert "fish: 8 boxes (more examples of a known class)" in user.text("#summary")
    assert " ~/Downloads/named-" in user.text("#command")
    user.page.locator("#downloads").fill("/media/Tom's disk")
    launcher, script, *flags, checkpoint = shlex.split(user.text("#command"))
    name = download.value.suggested_filename
    assert launcher == "torchrun" and script.endswith("main_open_world.py") and name != first_name
    assert flags == ["--teach", f"/media/Tom's disk/{name}", "--checkpoint"]
    assert Path(checkpoint).expanduser().resolve() == found.parent / "my runs/task1"


def test_a_moved_folder_of_video_frames_is_shown_and_taught_from_downloads(user, tmp_path):
    user.open(discover(tmp_path / "found", count=4).rename(tmp_path / "moved é#"))
    user.press("ArrowRight", "Enter")
    assert user.text("#image-name").startswith("clip.mp4#")
    assert user.page.evaluate("photo.decode().then(() => true)")
    user.press("Escape")
    user.name("apple", group=1)
    user.save()
    (tmp_path / "Downloads").mkdir()
    lesson = shutil.copy(user.file, tmp_path / "Downloads" / user.file_name)
    dataset = CustomDataset(lesson, needs_test=False)
    boxes = [(s.path, xyxy_to_xywh(s.boxes)[0]) for s in dataset.splits["train"]]
    assert dataset.classes.names == ("apple",)
    assert [kind_at(tmp_path, *box) for box in boxes] == ["red"] * 4


def test_a_page_with_no_detection_says_so(user, tmp_path):
    user.open(discover(tmp_path, count=0))
    user.press("Control+a", "Delete", "/", "]", "ArrowDown", "Enter")
    assert "found nothing" in user.text("#empty")


def test_3000_crops_are_drawn_as_they_are_reached_and_named_at_once(user, tmp_path):
    discovery, rng = Discovery(tmp_path, ["fish"]), np.random.default_rng(0)
    image, example, *_ = scene(0)
    corners = np.mgrid[:300:10, :200:10].reshape(2, -1).T
    boxes = np.hstack([corners, corners + 8])
    found = Detections(boxes, np.full(600, 0.6), np.ones(600, int), example.classes)
    for number in range(5):
        embeddings = np.eye(16)[np.full(600, number // 3)] + 0.01 * rng.normal(size=(600, 16))
        discovery.add(str(number), image, None, found, found, embeddings)
    discovery.write()
    user.open(tmp_path)
    drawn = user.crops.count()
    user.page.locator("#end").scroll_into_view_if_needed()
    expect(user.crops).to_have_count(2 * drawn)
    assert drawn < 200
    user.name("grain", group=1)
    user.name("grain", group=2)
    user.page.reload()
    assert user.text("#progress") == "3,000 boxes in 1 class"


@pytest.mark.parametrize("scheme, width", [("light", 1100), ("dark", 360)])
def test_the_page_fits_the_screen_with_legible_text_and_a_visible_focus(user, scheme, width):
    def luminance(colour):
        channels = np.array(colour[colour.index("(") + 1 : -1].split(","), float)[:3] / 255
        return ((channels + 0.055) / 1.055) ** 2.4 @ (0.2126, 0.7152, 0.0722)

    user.page.emulate_media(color_scheme=scheme)
    user.page.set_viewport_size({"width": width, "height": 600})
    user.name("a rather long name for a kind of apple", group=1)
    for key in ("End", "Home"):
        user.press(key)
        assert user.page.evaluate("""() => {
            const {x, y, right, bottom} = document.activeElement.getBoundingClientRect();
            return [[x + 9, y + 2], [right - 9, bottom - 2]].every(
                point => document.activeElement.contains(document.elementFromPoint(...point)));
        }""")
    assert user.page.evaluate("document.documentElement.scrollWidth") == width
    colours = user.page.locator("#name").evaluate(
        "n => [getComputedStyle(n, '::placeholder').color, getComputedStyle(n).backgroundColor]"
    )
    darker, lighter = sorted(map(luminance, colours))
    assert (lighter + 0.05) / (darker + 0.05) > 4.5  # WCAG's least contrast for text
    user.page.set_viewport_size(VIEWPORT)


def test_the_scripted_user_takes_a_range_and_then_mends_it():
    gains, nothing = np.array([-1, 1, 1, 1, -1, 1, 1, 1, -1]), np.zeros(9, bool)
    assert best_move(gains, nothing, 1) == (0, 7)
    assert best_move(gains, np.arange(9) < 8, 1) == (0,)
    assert best_move(np.full(9, -1), nothing, 5) == ()


def test_the_scripted_user_gathers_the_left_out_classes_within_its_clicks(user, tmp_path):
    photos = user.folder.parent / "photos"
    size = dict(zip(("width", "height"), SIZE, strict=True))
    coco = {
        "images": [{"id": n, "file_name": str(photos / f"{n}.png")} | size for n in range(8)],
        "annotations": [
            {"image_id": n, "category_id": kind, "bbox": bbox}
            for n in range(8)
            for kind, bbox in zip(kinds_in(n), xyxy_to_xywh(BOXES).tolist(), strict=True)
        ],
        "categories": [{"id": kind, "name": kind} for kind in set(kinds_in(1))],
    }
    (tmp_path / "all.json").write_text(json.dumps(coco))
    (tmp_path / "d.yaml").write_text("train: all.json\ntasks: [[cyan, green, blue, yellow]]")
    dataset = CustomDataset(tmp_path / "d.yaml", needs_test=False)
    assert name_groups(user.page, dataset, 20, tmp_path / "named.json") <= 20
    user.press("Escape")
    assert user.saved_kinds() == {("red", "red"): 17, ("white", "white"): 8}
