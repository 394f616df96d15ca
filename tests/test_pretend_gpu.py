"""Both programs, teaching and prediction on a pretend GPU. One subprocess runs every command."""

import json
import os
import sys
import time
import traceback
from collections import Counter
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import engine.runtime
import models.dinov2
from engine.trainer import Trainer
from models.backbone import Normalize
from models.ops import kernels
from scripts.compare_weights import write_lesson
from tests.conftest import ROOT, command, read
from tests.pretend_gpu import doubles, pretend_gpu, waits

SHORT = "--benchmark=scenes --max-images=3 --max-steps=2 --batch-size=2 --workers=0"
OPEN_WORLD, OOD = f"main_open_world {SHORT} --short-side=56", f"main_ood {SHORT} --optimizer=sgd"
ON_DINOV2 = "--preset=laptop --backbone-weights=none --decoder-layers=1"
LESSON = "--teach=lesson/objects.json"
COMMANDS = {
    "o1o": f"{OPEN_WORLD} --encoder-layers=1 --decoder-layers=2 --pseudo-score=0.1 --output=o1o",
    "laptop": f"{OPEN_WORLD} {ON_DINOV2} --output=laptop",
    "teach": f"{OPEN_WORLD} --checkpoint=laptop/task1 {LESSON} --output=laptop"
    " --max-steps=1 --optimizer=adamw",
    "discover": "predict --checkpoint=laptop/task2 --output=found --discover lesson",
    "general": f"{OPEN_WORLD} {ON_DINOV2} --general-head=packaged --output=general",
    "closed_form": f"{OPEN_WORLD} --checkpoint=general/task1 {LESSON} --output=general --epochs=0",
    "discover_general": "predict --checkpoint=general/task2 --output=found --discover lesson",
    "sr_vae": f"{OOD} --output=sr_vae",
    "plain": f"{OOD} --method=plain --max-steps=1 --output=plain",
    "predict": "predict --checkpoint=sr_vae --output=found_ood lesson",
}
PLANTED = f"{OPEN_WORLD} --cue=none --decoder-layers=1 --max-steps=1"
# The most times that a step of two images may wait for the device, by the model's class.
WAITS = {
    ("o1o", "O1O"): 1,  # the matcher
    ("o1o", "ProposalNetwork"): 1,  # its sampled boxes
    ("laptop", "O1ODenseDETR"): 0,
    ("teach", "O1ODenseDETR"): 0,
    ("general", "O1OGeneralDETR"): 0,
    ("plain", "FasterRCNN"): 8,  # 3 for each image's proposals and NMS, and 2 for sampling
    ("sr_vae", "SRVAE"): 9,  # and 1 for the foreground boxes
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretend")
    script = "import sys; from tests.test_pretend_gpu import run_all; run_all(sys.argv[1])"
    done = command(sys.executable, "-c", script, folder, env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    return read(folder / "outcomes.json")


@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_mixes_devices(outcomes, name):
    assert outcomes[name]["error"] is None, outcomes[name]["error"]


@pytest.mark.parametrize("name", COMMANDS)
def test_only_the_kernels_check_puts_float64_on_the_device(outcomes, name):
    assert [line for line in outcomes[name]["doubles"] if not line.startswith("models/ops")] == []


@pytest.mark.parametrize(("name", "model"), WAITS)
def test_a_step_waits_no_more_than_it_must(outcomes, name, model):
    waits = outcomes[name]["waits"][model]
    assert len(waits) <= WAITS[name, model], Counter(waits)


def test_a_run_says_where_it_works_and_tries_its_largest_batch_first(outcomes):
    for name in ("o1o", "sr_vae"):
        assert "running on a pretend GPU (0 GB), in 1 process, in bf16" in outcomes[name]["output"]
        assert "of GPU memory on the largest batch" in outcomes[name]["output"]
    assert "runs on the CUDA kernel" in outcomes["o1o"]["output"]


def test_training_batches_are_padded_to_32_unless_their_sides_are_whole_patches(outcomes):
    assert outcomes["o1o"]["shapes"][-1] == [64, 64] and outcomes["laptop"]["shapes"][-1] == [
        56,
        56,
    ]


def test_planted_bugs_are_caught(outcomes):
    assert "found cuda:0 and cpu" in outcomes["a tensor left on the CPU"]["error"]
    careless = outcomes["a needless wait, in float64"]
    assert len(careless["waits"]["O1O"]) == WAITS["o1o", "O1O"] + 1 and careless["doubles"]


def run_command(line):
    """Returns a command's output and error, its batches' shapes, and each model's most waits."""
    worst, shapes, step = {}, [], Trainer.step

    def counted_step(trainer, batches, position):
        waits.clear()
        losses = step(trainer, batches, position)
        shapes.append(batches[0].images.shape[1:3])
        model = type(trainer.model).__name__
        worst[model] = max(worst.get(model, []), waits[:], key=len)
        return losses

    doubles.clear()
    (program, *flags), error, started = line.split(), None, time.process_time()
    with patch.object(Trainer, "step", counted_step), redirect_stdout(StringIO()) as output:
        try:
            import_module(program).main(flags)
        except (Exception, SystemExit):
            error = traceback.format_exc()
    seconds = time.process_time() - started
    return {
        "output": output.getvalue(),
        "error": error,
        "waits": worst,
        "doubles": sorted(doubles),
        "seconds": seconds,
        "shapes": shapes,
    }


def spare_the_cpu():
    """Cuts the work that never reaches the device."""
    save = Image.Image.save

    def save_small(image, *args, **options):
        save(image.resize((8, 8)) if image.width > 300 else image, *args, **options)

    Image.Image.save = save_small
    Figure.savefig = lambda *_, **__: None
    engine.runtime.cores_per_process = lambda: 1  # so that predict.py starts no loader process
    models.dinov2.SIZES["small"] = 384, 2, 6


def run_all(folder):
    os.chdir(folder)
    write_lesson(Path("lesson"))
    spare_the_cpu()
    kernels.trusted_kernel("cpu")
    cpu_kernel = kernels.build("cpu.cpp")
    kernels.build = lambda source: cpu_kernel  # the data is on the CPU
    normalize = Normalize.forward
    bugs = {
        "a tensor left on the CPU": lambda *args: normalize(*args) * torch.ones(1),
        "a needless wait, in float64": lambda layer, batch: (
            normalize(layer, batch) * bool(batch.sizes.double().any())
        ),
    }
    with pretend_gpu():
        results = {name: run_command(line) for name, line in COMMANDS.items()}
        for index, (name, bug) in enumerate(bugs.items()):
            with patch.object(Normalize, "forward", bug):
                results[name] = run_command(f"{PLANTED} --output=planted{index}")
    Path("outcomes.json").write_text(json.dumps(results))
