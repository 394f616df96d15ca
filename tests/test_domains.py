"""The parts of `benchmarks.domains` that need no training."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from benchmarks.domains import domains_table
from benchmarks.lessons import as_coco, named_examples, random_examples
from benchmarks.steps import run_step
from datasets.custom.dataset import CustomDataset
from util.errors import UserError
from util.structures import ClassSplit, Sample

CLASSES = ClassSplit.flat(["cat"], ["fox", "owl"])
LEFT_OUT = range(1, 3)
CAT, FOX, OWL, NOTHING = ([12 * place, 0, 10, 10] for place in range(4))  # x, y, width, height


@pytest.fixture
def samples(tmp_path):
    """Twelve images, each with a cat, a fox and an owl. Only the first two owls are not crowds."""
    rng, samples = np.random.default_rng(0), []
    boxes = np.array([[x, y, x + width, y + height] for x, y, width, height in (CAT, FOX, OWL)])
    for index in range(12):
        path = tmp_path / f"{index}.png"
        Image.fromarray(rng.integers(0, 255, (48, 64, 3), np.uint8)).save(path)
        crowds = np.array([False, False, index > 1])
        samples.append(Sample(str(index), path, (64, 48), boxes, np.arange(3), crowds))
    return samples


def test_a_random_lesson_holds_only_the_drawn_boxes_of_left_out_classes(samples, tmp_path):
    one, ten = (random_examples(samples, LEFT_OUT, count, 0) for count in (1, 10))
    drawn = {(example.sample.id, example.label) for example in ten}
    assert sorted(label for _, label in drawn) == [1] * 10 + [2] * 2
    assert len(one) == 2 and {(example.sample.id, example.label) for example in one} < drawn

    (tmp_path / "lesson.json").write_text(json.dumps(as_coco(ten, CLASSES)))
    lesson = CustomDataset(tmp_path / "lesson.json", needs_test=False)
    read = {
        (sample.id, lesson.classes.name(label), *box)
        for sample in lesson.splits["train"]
        for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)
    }
    assert read == {(e.sample.id, CLASSES.name(e.label), *e.box.tolist()) for e in ten}


def test_a_first_group_is_named_whole_if_most_of_it_shows_a_left_out_class(samples, tmp_path):
    groups = [[FOX, FOX, NOTHING], [OWL, NOTHING], *[[CAT]] * 8, [OWL], [OWL]]
    names = [*(f"group {number}" for number in range(1, 12)), "ungrouped"]
    for index in range(3):
        shutil.copy(samples[index + 5].path, tmp_path / f"copy{index}.png")
    content = {
        "images": [{"id": index, "file_name": f"copy{index}.png"} for index in range(3)],
        "annotations": [
            {"image_id": image, "category_id": group, "bbox": box}
            for group, boxes in enumerate(groups)
            for image, box in enumerate(boxes)
        ],
        "categories": [{"id": group, "name": name} for group, name in enumerate(names)],
    }
    (tmp_path / "discovered.json").write_text(json.dumps(content))
    examples = named_examples(tmp_path / "discovered.json", samples, LEFT_OUT)
    named = [(example.sample.id, example.label, example.box[0]) for example in examples]
    assert named == [("5", 1, FOX[0]), ("6", 1, FOX[0]), ("7", 1, NOTHING[0])]


def test_a_step_is_tried_until_it_finishes_and_never_mistaken_for_another(tmp_path):
    program, folder = tmp_path / "program.py", tmp_path / "step"
    program.write_text("raise SystemExit('no luck')")
    with pytest.raises(UserError, match="no luck"):
        run_step(folder, program, ["a"], 1)
    program.write_text("import time\nwhile time.process_time() < 0.1: pass")
    step = run_step(folder, program, ["a"], 1)
    assert step.attempts == 2 and min(step.cpu_seconds, step.wall_seconds) > 0.07
    program.unlink()
    assert run_step(folder, program, ["a"], 1) == step
    for arguments, inputs in ((["b"], 1), (["a"], 2)):
        with pytest.raises(UserError, match="other flags or inputs"):
            run_step(folder, program, arguments, inputs)


def test_a_column_with_a_gap_has_no_mean():
    table = domains_table({"a": [10, 0, None], "b": [30, 5, 2]}, ["known"])
    assert table[-1] == ["Mean", "20.0", "2.5", "-"]
