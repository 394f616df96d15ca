"""What the tests of `main_ood.py` share."""

import pytest
from PIL import Image


def skip_figures(patch):
    """Figures take most of a small run's time. The `ood_runs` fixture draws them all."""
    blank = Image.new("RGB", (1, 1))
    patch.setattr("engine.run.plot_losses", lambda *_: None)
    patch.setattr("engine.ood.evaluate.plot_scores", lambda *_: None)
    patch.setattr("engine.ood.evaluate._draw_panels", lambda *_: None)
    for module in ("evaluate", "evaluate_stage"):
        patch.setattr(f"engine.ood.{module}.draw_examples", lambda *_: blank)


@pytest.fixture(autouse=True)
def without_figures(monkeypatch):
    skip_figures(monkeypatch)


def files_naming(folder, path):
    """The files under `folder` that hold `path`, as UTF-8 or as NumPy stores text."""
    forms = [str(path).encode(encoding) for encoding in ("utf-8", "utf-32-le")]
    files = [file for file in folder.rglob("*") if file.is_file()]
    return [file for file in files if any(form in file.read_bytes() for form in forms)]
