"""The detector for a user's dataset beside RF-DETR Small, and `predict.py` around it.

Ours has pretrained DINOv2 and the general head. Its decoder, and the peer, have random weights.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageChops

import oddspot
from benchmarks.timing import TARGETS, Row, Setting, in_turns, photographs, run_python, seconds
from datasets.coco_classes import coco_classes
from engine.build import build_model
from engine.checkpoint import Checkpoint
from engine.config.common import Machine, Precision
from engine.config.open_world_presets import laptop_with_general_head
from engine.runtime import DTYPES, Runtime
from models.backbone import Normalize
from models.general_detr import GeneralDETR
from models.pretrained import load_pretrained
from util.files import write_json
from util.images import read_image
from util.video import video_writer

SIZE, FULL_HD = (1024, 768), (1920, 1080)
PEER_SIDE = 512
SERIES = 20  # photographs, or frames


class RfDetr:
    """Runs `transformers`' RF-DETR at the size of Small, with weights of the given precision."""

    def __init__(self, setting: Setting, precision: Precision) -> None:
        import transformers  # slow to import

        library: Any = transformers
        backbone = library.RfDetrDinov2Config(
            hidden_size=384,
            num_attention_heads=6,
            image_size=PEER_SIDE,
            patch_size=16,
            num_windows=2,
            out_indices=[3, 6, 9, 12],
        )
        config = library.RfDetrConfig(backbone_config=backbone, decoder_n_points=2, num_labels=91)
        self.device, self.dtype = Runtime(Machine(device=setting.device)).device, DTYPES[precision]
        self.model = library.RfDetrForObjectDetection(config).to(self.device, self.dtype).eval()
        self.normalize = Normalize().to(self.device)

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> None:
        resized = np.array(image.resize((PEER_SIDE, PEER_SIDE), Image.Resampling.BILINEAR))
        pixels = self.normalize.pixels(torch.from_numpy(resized)[None].to(self.device))
        outputs = self.model(pixels.to(self.dtype).contiguous())
        outputs.logits.sigmoid().flatten(1).topk(100).indices.cpu()


@cache
def _checkpoint(setting: Setting) -> Path:
    config, classes = laptop_with_general_head(), coco_classes("mowod")
    model = build_model(config, classes, 1)
    assert isinstance(model, GeneralDETR)
    load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
    model.load_general_head()
    model.is_trained.fill_(True)
    labels = torch.arange(400) % model.known
    model.distance.fit(torch.randn(len(labels), model.backbone.body.width), labels)
    path, record = setting.folder / "laptop.pt", {"precision": "bf16"}
    Checkpoint(path, config, {}, classes, 1, model.state_dict(), provenance=record).save()
    return path


@cache
def _onnx_file(setting: Setting) -> Path:
    path = setting.folder / "laptop.onnx"
    run_python("export.py", f"--checkpoint={_checkpoint(setting)}", f"--output={path}")
    return path


def _best_precision(setting: Setting) -> Precision:
    return Runtime(Machine(device=setting.device)).precision


def _beside_peer(setting: Setting, name: str, ours: Callable[..., Any], peer: Precision) -> Row:
    image = read_image(photographs(setting.folder, 1, SIZE)[0].path)
    works = [partial(detector, image) for detector in (RfDetr(setting, peer), ours)]
    theirs, times = in_turns(works, 3 * setting.repeats)
    return Row(f"{name}, against RF-DETR Small in {peer}", theirs, times)


def laptop(setting: Setting) -> Iterator[Row]:
    """Times `oddspot.load` from a decoded photograph to its detections."""
    precisions: set[Precision] = {"fp32", _best_precision(setting)}
    for precision in sorted(precisions):
        detector = oddspot.load(_checkpoint(setting), device=setting.device, precision=precision)
        yield _beside_peer(setting, f"`laptop` in {precision}", detector, precision)


def onnx(setting: Setting) -> Iterator[Row]:
    """Times the same with the exported file."""
    detector = oddspot.load(_onnx_file(setting))
    yield _beside_peer(setting, "`laptop`'s ONNX file", detector, _best_precision(setting))


def _series(setting: Setting) -> dict[str, Sequence[object]]:
    """Writes photographs and a video that pans over the first, and returns ways to pass them."""
    (folder := setting.folder / "series").mkdir()
    paths = [sample.path for sample in photographs(folder, SERIES + 1, FULL_HD)]
    with video_writer(folder / "clip.mp4") as write:
        image = read_image(paths[0])
        for number in range(len(paths)):
            write(ImageChops.offset(image, 4 * number, 0), number / 25)
    found = [
        {"image_id": path.stem, "category": "person", "bbox": [200 * n, 0, 150, 400], "score": 0.9}
        for path in paths
        for n in range(TARGETS)
    ]
    write_json(known := folder / "known.json", found)
    return {
        "one": paths[:1],
        "photograph": paths,
        "photograph with `--known`": [f"--known={known}", *paths],
        "frame": [folder / "clip.mp4"],
    }


def predict(setting: Setting) -> Iterator[Row]:
    """Times `predict.py` on one photograph, and then what each further one, or frame, adds."""
    inputs = _series(setting)

    def command(model: Path, kind: str) -> Callable[[], None]:
        flags = f"--checkpoint={model}", f"--output={setting.folder / 'found'}"
        return partial(run_python, "predict.py", *flags, *inputs[kind])

    works = [command(model, "one") for model in (_checkpoint(setting), _onnx_file(setting))]
    importing, start, onnx_start = in_turns(
        [partial(run_python, "-c", "import torch"), *works], setting.repeats
    )
    yield Row("`predict.py` on one photograph, against importing torch", importing, start)
    yield Row("The same with the ONNX file", importing, onnx_start)

    (path,) = inputs.pop("one")
    detect = partial(oddspot.load(_checkpoint(setting)), read_image(Path(str(path))))
    for kind in inputs:
        (alone,) = in_turns([detect], setting.repeats)
        whole = [seconds(command(_checkpoint(setting), kind)) for _ in range(setting.repeats)]
        each = [(total - first) / SERIES for total, first in zip(whole, start, strict=True)]
        yield Row(f"Each further 1080p {kind}, against the detector alone", alone, each)
