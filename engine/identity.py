"""A run's identity is all that decides its weights. This tells in words how two of them differ."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.checkpoint import C, Checkpoint
from engine.paths import names_only
from engine.run_folder import Record, holds_training, read_record
from util.config import to_flat_dict
from util.errors import UserError
from util.files import digest
from util.fingerprint import content_digests
from util.image_files import files_under

# The entries that are digests, and what a change in each means.
DIGESTS = {
    "training_annotations": "other training images or boxes",
    "training_images": "other pixels in its training images, whose files have since been replaced",
    "rejected_boxes": "other rejected crops",
    "starting_weights": "other starting weights",
    "pseudo_label_digest": "other boxes in the file of --pseudo-labels",
    "tags": "other tags",
    "class_vectors": "other class vectors",
}
CONTENT = "_content"  # ends the name of the digest of the file that a setting names


class ConflictError(UserError):
    """Says that the folder holds work on another run than the one that was asked for."""

    def __init__(self, message: str, difference: str, stored: Record) -> None:
        super().__init__(message)
        self.difference, self.stored = difference, stored


def with_file_contents(identity: Record) -> Record:
    """Returns the identity with a digest of each file or folder that a setting names.

    These may then move, and a finished run needs none of them.
    """
    contents = {}
    for name, value in identity.items():
        path = Path(value) if isinstance(value, str) else None
        if path and path.is_file():
            contents[name + CONTENT] = content_digests([path])[0]
        elif path and path.is_absolute() and path.is_dir():  # reading it whole could take hours
            sizes = [(file.relative_to(path), file.stat().st_size) for file in files_under(path)]
            contents[name + CONTENT] = digest(sizes)
    return identity | contents


def first_difference(stored: Record, identity: Record, config: Any) -> str | None:
    """Returns words that follow "holds a run with", or None if the identities agree.

    An earlier release stored fewer entries. A missing setting is compared with its field's
    default, which must be what that release did, and a missing digest with nothing.
    """
    defaults = to_flat_dict(type(config)())
    del defaults["split_by_id"]  # `with_stored_split` takes it from the stored run
    stored = defaults | names_only(stored)
    for name, value in names_only(identity).items():
        if stored.get(name, value) == value:
            continue
        flag = name.removesuffix(CONTENT).replace("_", "-")
        if name.endswith(CONTENT):
            return f"other content in the file of --{flag}"
        return DIGESTS.get(name) or f"{flag} {_as_text(stored[name])}, not {_as_text(value)}"
    return None


def with_stored_split(config: C, folder: Path, start: Checkpoint[C] | None, task: int = 1) -> C:
    """Returns the config with the rule that split the dataset when this run began.

    Under today's rule, a run that version 0.1.0 began would be tested on its training images.
    """
    by_id = False
    if holds_training(folder) and (folder / "config.json").exists():
        by_id = read_record(folder / "config.json").get("split_by_id", True)
    elif start and (task > 1 or start.config.data.benchmark == config.data.benchmark):
        by_id = start.config.data.split_by_id
    return replace(config, data=replace(config.data, split_by_id=by_id))


def stored_outlier_flags(folder: Path) -> dict[str, Any]:
    """Returns the flags that give an OOD run of version 0.1.0 the outliers that it began with."""
    path = folder / "config.json"
    if holds_training(folder) and path.exists() and "shared_noise" not in read_record(path):
        return {"shared_noise": False, "ranking_margin": 0.0}
    return {}


def _as_text(value: object) -> str:
    return f"[{', '.join(map(str, value))}]" if isinstance(value, list) else str(value)
