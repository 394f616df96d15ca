"""What open-vocabulary training reads beside boxes: class vectors, tags, the authors' regions."""

import io
import pickle
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datasets.staged import COCO_NAMES
from util.errors import UserError, describe
from util.files import atomic_write, read_json
from util.structures import CLIP, Array, ClassSplit, ImageIndex, Sample, name_key

FORMAT = 1  # of class_vectors.npz
LEAST_PSEUDO_SCORE = 0.95
SYNONYMS = {  # ours; the authors take LVIS's
    "airplane": "aeroplane, plane",
    "bicycle": "bike",
    "cell phone": "cellphone, mobile phone, cellular phone",
    "couch": "sofa",
    "donut": "doughnut",
    "hair drier": "hair dryer",
    "hot dog": "hotdog",
    "motorcycle": "motorbike",
    "person": "man, woman, boy, girl, child, baby",
    "refrigerator": "fridge",
    "remote": "remote control",
    "skis": "ski",
    "tie": "necktie",
    "tv": "television",
}


class ClassVectors(NamedTuple):
    names: list[str]
    vectors: Array  # (K, E)
    encoder: str  # vectors of different encoders lie in unrelated spaces, even at one width

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            np.savez(file, format=FORMAT, **self._asdict())


def read_class_vectors(path: Path, names: Sequence[str]) -> ClassVectors:
    """Reads these classes' vectors from our file, or from the authors' array for COCO."""
    try:
        content = np.load(path)
        if isinstance(content, np.ndarray):
            if content.shape != (80, 512):
                raise ValueError(f"its shape is {content.shape}")
            content = {"names": COCO_NAMES, "vectors": content, "encoder": CLIP}
        vectors = np.asarray(content["vectors"], np.float32)
        if vectors.ndim != 2 or not np.isfinite(vectors).all():
            raise ValueError("its vectors are not rows of numbers")
        rows = dict(zip(map(name_key, content["names"]), vectors, strict=True))
        encoder = str(content["encoder"])
    except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is not a file of class vectors ({describe(error)}); it must be an .npz with "
            "names, vectors and encoder, or an .npy with CLIP's 80 x 512 for COCO"
        ) from error
    if missing := [name for name in names if name_key(name) not in rows]:
        raise UserError(f"{path} has no vector for {missing[0]!r}; add it, or pass another file")
    return ClassVectors(list(names), np.stack([rows[name_key(name)] for name in names]), encoder)


def tags_of_captions(path: Path, samples: list[Sample], classes: ClassSplit) -> dict[str, set[int]]:
    """Returns the classes that each image's captions name, as whole words."""
    labels = {
        word: label
        for label, name in enumerate(classes.names)
        for word in (name, *filter(None, SYNONYMS.get(name, "").split(", ")))
    }
    # The longest first: a "teddy bear" is no bear.
    words = re.compile(rf"\b({'|'.join(sorted(labels, key=len, reverse=True))})\b")
    index, tags = ImageIndex((sample.id for sample in samples), path), dict[str | None, set[int]]()
    try:
        for item in read_json(path)["annotations"]:
            named = map(labels.__getitem__, words.findall(name_key(item["caption"])))
            tags.setdefault(index.find(item["image_id"]), set()).update(named)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not a COCO captions file ({describe(error)}); restore it, or pass --tags"
        ) from error
    return _without_empty(tags)


def read_tags(path: Path, samples: list[Sample], classes: ClassSplit) -> dict[str, set[int]]:
    """Returns the classes that a JSON file lists for each image."""

    def is_names(value: object) -> bool:
        return isinstance(value, list) and all(isinstance(name, str) for name in value)

    content = read_json(path)
    index = ImageIndex((sample.id for sample in samples), path)
    if not isinstance(content, dict) or not all(map(is_names, content.values())):
        raise UserError(f'{path} is not a tags file; write it as {{"image id": ["class", ...]}}')
    tags = dict[str | None, set[int]]()
    for key, names in content.items():
        image_id = index.find(key) or index.find(Path(key).stem)
        tags.setdefault(image_id, set()).update(classes.label(name, path) for name in names)
    return _without_empty(tags)


def _without_empty(tags: dict[str | None, set[int]]) -> dict[str, set[int]]:
    """Drops the images without a tag, and the tags of images that are not among the samples."""
    return {image_id: labels for image_id, labels in tags.items() if image_id and labels}


def _numeric_dtype(*arguments: Any) -> "np.dtype[Any]":
    if (dtype := np.dtype(*arguments)).kind not in "fiub":  # an object's bytes are a pickle again
        raise pickle.UnpicklingError(f"it holds values of type {dtype}")
    return dtype  # type: ignore[no-any-return]


def _storage(data: bytes) -> Any:
    import torch  # the other readers need none

    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


class _PlainUnpickler(pickle.Unpickler):
    """Builds lists, numbers, arrays and tensors, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        match module, name:
            case "numpy", "dtype":
                return _numeric_dtype
            case "torch.storage", "_load_from_bytes":
                return _storage
            case (
                ("numpy", "ndarray")
                | ("numpy._core.multiarray", "_reconstruct" | "scalar")
                | ("numpy._core.numeric", "_frombuffer")
                | ("torch._utils", "_rebuild_tensor_v2")
                | ("collections", "OrderedDict")
                | ("_codecs", "encode")
            ):
                return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def _numbers(value: Any) -> Array:
    value = value.detach() if hasattr(value, "detach") else value
    return np.array(value.tolist() if hasattr(value, "tolist") else value, np.float32)


class RegionTargets(NamedTuple):
    """Holds what an image teaches besides its true boxes: regions to distil, and pseudo-boxes."""

    regions: Array  # (N, 4)
    embeddings: Array  # (N, E)
    pseudo_boxes: Array  # (M, 4)
    tags: Array  # (M,)


def read_authors_guidance(folder: Path, sample: Sample, classes: ClassSplit) -> RegionTargets:
    """Reads an image's two files, either of which it may lack, from coco_props.tar.gz unpacked."""
    regions, embeddings, boxes, tags = [], [], [], []
    try:
        if (path := folder / "classagnostic_distilfeats" / f"{sample.id}.pkl").exists():
            for box, embedding in _PlainUnpickler(io.BytesIO(path.read_bytes())).load():
                regions.append(_numbers(box).reshape(4))
                embeddings.append(_numbers(embedding).reshape(512))
        if (path := folder / "class_specific" / f"{sample.id}.pkl").exists():
            found = _PlainUnpickler(io.BytesIO(path.read_bytes())).load()
            for category, (candidates, scores) in found.items():
                if len(scores) and (scores := _numbers(scores)).max() > LEAST_PSEUDO_SCORE:
                    boxes.append(_numbers(candidates[scores.argmax()]).reshape(4))
                    tags.append(classes.category_ids[:-1].index(int(category)))
    except Exception as error:  # unpickling damaged bytes can raise anything
        raise UserError(
            f"{path} is not one of OCA's region files ({describe(error)}); unpack it again"
        ) from error
    return RegionTargets(
        np.reshape(regions, (-1, 4)),
        np.reshape(embeddings, (-1, 512)),
        np.reshape(boxes, (-1, 4)),
        np.array(tags, np.int64),
    )
