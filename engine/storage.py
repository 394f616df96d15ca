"""Tensor files: written atomically, and read without running code from them."""

import argparse
import io
import warnings
from pathlib import Path
from typing import Any

import torch

from util.errors import UserError
from util.files import atomic_write

FORMAT = 1  # of checkpoints, and of the files that a stage resumes from


def save(path: Path, content: dict[str, Any]) -> None:
    """Writes tensors and plain values to `path`, with the number of their format."""
    buffer = io.BytesIO()  # torch.save would hide a full disk behind an error of its own
    torch.save({"format": FORMAT} | content, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def load(path: Path) -> dict[str, Any]:
    """Reads what `save` wrote, or an official checkpoint, onto the CPU."""
    if not path.is_file():
        raise UserError(f"{path} does not exist; check the path")
    try:
        # Official checkpoints hold a Namespace, which is a plain container.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # unpickling damaged bytes can raise anything
        fix = "pass a task's checkpoint.pt or an official O1O .pth"
        if path.parent.name == "stages":
            fix = "delete it, and that stage starts again"
        raise UserError(
            f"{path} is not a checkpoint, is damaged, or holds more than tensors and plain values; "
            + fix
        ) from error
    if content.get("format", FORMAT) != FORMAT:
        raise UserError(f"{path} has format {content['format']}; upgrade oddspot to read it")
    return content
