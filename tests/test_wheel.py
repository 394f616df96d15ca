"""The installed package, outside the checkout."""

import os
import subprocess
import sys

from hatchling.build import build_wheel

from tests.conftest import QUICK, ROOT

CALL = """
import sys, numpy, oddspot, models
from oddspot.models.ops.deform_attn import _has_kernel
found = oddspot.load("runs/scenes/o1o/task1", min_score=0)(numpy.zeros((50, 60, 3), "uint8"))
assert len(found) == 100 and found.draw() and models.MINE and _has_kernel("cpu")
assert not {"datasets", "engine", "util"} & sys.modules.keys()
"""


def test_the_wheel_trains_and_detects_beside_a_users_own_models_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    wheel, site = tmp_path / build_wheel(str(tmp_path)), tmp_path / "site"
    (tmp_path / "models.py").write_text("MINE = True")

    def run(*words):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "oddspot"}
    assert (site / "oddspot/engine/deploy/discover.html").exists()
    run(site / "bin/oddspot", "open-world", "--task=1", "--cue=none", *QUICK)
    run(sys.executable, "-c", CALL)
