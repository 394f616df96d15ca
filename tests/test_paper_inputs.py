"""What stands under a table that has the paper's rows."""

import pytest

from evaluation.paper_inputs import ood_differences_from_paper
from evaluation.tables import notes, write_table

README_RUN = {
    "preset": "paper",
    "backbone_weights": "dino",
    "precision": "bf16",
    "cue": "normals",
    "geometry": "depth-anything/Depth-Anything-V2-Small-hf",
}


def record(task=1, listed="owod_all_task_test_nodup", official_batches=False, **training):
    return {
        "task": task,
        "list": listed,
        "unknown_recall": 50,
        "ap_per_class": {},
        "evaluation": {"official_batches": official_batches},
        "training": training,
    }


def test_the_default_run_names_each_input_that_is_not_the_papers(tmp_path):
    lines = notes(record(**README_RUN), record(2, **README_RUN))
    write_table(tmp_path / "t", [["", "mAP"], ["o1o", "1.0"]], "note", lines)
    for suffix, end_of_table in ((".md", "1.0 |"), (".tex", r"\end{tabular}")):
        below = (tmp_path / f"t{suffix}").read_text().partition(end_of_table)[2]
        for words in ("our proposal network", "Small-hf, not from Omnidata", "bf16", "padded"):
            assert below.count(words) == 1
        assert "Task 2: The replay images" in below


@pytest.mark.parametrize(
    ("training", "said"),
    [
        ({"changed_settings": {"epochs": 3}}, "not the paper's: epochs 3."),
        ({"preset": "laptop", "cue": "features"}, "--preset laptop"),
        ({"backbone_weights": "timm/resnet50.a1_in1k"}, "a1_in1k, not DINO's"),
        ({"cue": "boxes.json", "geometry": "none"}, "came from boxes.json"),
        ({"cue": "depth"}, "saw depth"),
    ],
)
def test_a_changed_input_is_named(training, said):
    assert said in "".join(notes(record(**README_RUN | training)))
    assert said not in "".join(notes(record(**README_RUN)))


def test_an_ood_run_names_them_too_if_its_table_has_published_rows():
    training = README_RUN | {"backbone_weights": "timm/tv", "max_steps": None, "held_out": 0.02}
    run = {"published": True, "training": training}
    _, weights, held_out, precision = ood_differences_from_paper([run, run])
    assert "timm/tv, not MSRA's" in weights and "2%" in held_out and "bf16" in precision
    assert ood_differences_from_paper([run | {"published": False}]) == []


def test_nothing_is_said_of_the_authors_own_evaluation_or_of_another_benchmark():
    assert notes(record(official_batches=True, trained_by="the authors of O1O")) == []
    assert notes(record(listed="test", **README_RUN)) == []
