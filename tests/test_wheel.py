"""The installed package, outside the checkout."""

import os
import subprocess
import sys
from zipfile import ZipFile

import pytest
from hatchling.build import build_editable, build_wheel

from scripts.wheel_hook import FOLDERS
from tests.conftest import QUICK, ROOT

TRAIN_AND_DETECT = """
import sys, numpy, oddspot, models
from importlib.metadata import entry_points
from oddspot.models.ops.kernels import kernel_name

entry_points(group="console_scripts")["oddspot"].load()()
found = oddspot.load("runs/scenes/o1o/task1", min_score=0)(numpy.zeros((50, 60, 3), "uint8"))
assert len(found) == 100 and models.IS_THE_USERS and kernel_name("cpu") == "cpu"
assert not {"datasets", "engine", "util"} & sys.modules.keys()
"""


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    """Returns a function that builds a wheel of the checkout, and unpacks it as pip would."""

    def unpack(build):
        monkeypatch.chdir(ROOT)
        with ZipFile(tmp_path / build(str(tmp_path))) as wheel:
            wheel.extractall(tmp_path / "site")
        return tmp_path / "site"

    return unpack


def test_the_wheel_has_one_package_with_every_file_of_the_source(unpacked):
    site = unpacked(build_wheel)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"oddspot"}
    sources = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.*")]
    others = [path for path in sources if path.suffix not in (".py", ".pyc")]
    assert {".html", ".js", ".css", ".cpp", ".cu"} <= {path.suffix for path in others}
    for path in others:
        assert (site / "oddspot" / path.relative_to(ROOT)).read_bytes() == path.read_bytes()


def test_the_wheel_trains_and_detects_beside_a_users_models_folder(unpacked, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(unpacked(build_wheel))}
    (tmp_path / "models.py").write_text("IS_THE_USERS = True")
    words = [sys.executable, "-c", TRAIN_AND_DETECT, "open-world", "--cue=none", *QUICK]
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_editable_install_runs_the_checkout_itself(unpacked):
    site = unpacked(build_editable)
    code = f"import site; site.addsitedir({str(site)!r}); import oddspot; print(oddspot.__file__)"
    done = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == str(ROOT.resolve() / "oddspot/__init__.py"), done.stderr
