"""Train the general box head on every box of VOC's and COCO's training images, whatever its class.

It first learns from all images at a small size, and then from COCO's at two sizes: COCO labels
more kinds of object, so fewer real ones are taught as background. Last come COCO's images with
random shapes pasted on them. DINOv2 stays frozen.

example:
  python -m scripts.train_general_head --data /datasets --output runs/general
  torchrun main_open_world.py --benchmark parts/ --general-head runs/general/head.safetensors
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from datasets.formats.coco import read_coco
from datasets.open_world import DataConfig, open_benchmark
from datasets.pasted_shapes import with_pasted_shapes
from datasets.transforms import ImageConfig
from engine.config.common import Machine
from engine.config.open_world_presets import laptop
from engine.run import Run
from engine.run_folder import locked
from engine.runtime import Runtime
from engine.train import fit
from models.backbone import Dinov2, Normalize
from models.config import BackboneName
from models.deformable_detr import count_boxes
from models.dinov2 import PATCH
from models.general_head import GeneralHead, point_losses
from models.pretrained import load_pretrained
from util.batch import Batch
from util.config import Parser, add_flags, override
from util.distributed import broadcast, process_group
from util.errors import one_line_errors
from util.files import atomic_write
from util.process import is_main_process, log, tune_allocators
from util.structures import Sample

OBJECT, CROWD = 0, 1
SMALL = ImageConfig(
    short_side=196, long_side=560, train_sides=(196,), crop=False, multiple=PATCH, views=1
)
LARGE = replace(SMALL, short_side=336, train_sides=(336, 196), views=2)
PASTED = replace(SMALL, short_side=280, train_sides=(280,))


class GeneralHeadTraining(nn.Module):
    """Puts the general head on frozen DINOv2, and returns its losses."""

    def __init__(self, backbone: BackboneName) -> None:
        super().__init__()
        dinov2 = Dinov2(backbone, width=32, fine_tune=False)
        load_pretrained(dinov2, "dino", "--backbone")
        self.normalize, self.body = Normalize(), dinov2.body
        torch.manual_seed(0)
        self.head = GeneralHead(2 * self.body.width)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.head.parameters()), "rate": "main", "clip": False}]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        pixels = self.normalize(batch)
        patches = self.body(pixels, batch.unpadded_sizes)
        # An edge is an edge in a negative too, as in a thermal image.
        signs = 2 * torch.randint(2, (len(pixels), 1, 1, 1), device=pixels.device) - 1
        outputs = self.head(patches, signs * pixels)

        boxes, labels, valid = batch.targets
        boxes, is_crowd, points = boxes / PATCH, valid & (labels == CROWD), outputs.points
        inside = ((boxes[:, :, None, :2] < points) & (points < boxes[:, :, None, 2:])).all(-1)
        unpadded = (points < batch.sizes[:, None] / PATCH).all(-1)
        background = unpadded & ~(inside & is_crowd[..., None]).any(1)
        targets = batch.targets._replace(boxes=boxes, valid=valid & ~is_crowd)
        logits, weights = outputs.object_logits[..., None], background[..., None].float()
        box_loss, object_loss = point_losses(outputs, logits, targets, weights)
        num_boxes = count_boxes(targets, batch.num_boxes)
        return {"boxes": box_loss / num_boxes, "object": object_loss / num_boxes}


def read_training_images(data: Path) -> tuple[list[Sample], list[Sample]]:
    """Returns COCO's and VOC's training images, with each box labelled OBJECT or CROWD."""
    annotations = data / "coco/annotations/instances_train2017.json"
    coco = read_coco(annotations, data / "coco/train2017", lambda _: OBJECT)
    coco = [s.with_objects(s.boxes, np.where(s.difficult, CROWD, OBJECT)) for s in coco]
    voc = open_benchmark(DataConfig(benchmark="mowod", data=str(data), subset=True)).train(1)
    voc = [s.with_objects(s.boxes, np.full(len(s.labels), OBJECT)) for s in voc]
    return [sample for sample in coco if len(sample.labels)], voc


def paste_shapes(samples: list[Sample], folder: Path) -> list[Sample]:
    """Returns copies of the images with random shapes on them, which the main process writes."""
    rng = np.random.default_rng(0)
    local = samples if is_main_process() else []
    return broadcast([with_pasted_shapes(s, folder / f"{s.id}.jpg", OBJECT, rng) for s in local])


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="holds VOCdevkit/ and coco/")
    add("--output", type=Path, required=True, metavar="DIR", help="gets head.safetensors")
    add("--backbone", default="dinov2_small", help="default: dinov2_small")
    add("--small-epochs", type=float, default=5, metavar="X", help="default: 5")
    add("--large-epochs", type=float, default=12, metavar="X", help="default: 12")
    add("--pasted-epochs", type=float, default=3, metavar="X", help="default: 3")
    add_flags(parser, Machine, "machine")
    args = parser.parse_args(argv)
    tune_allocators()
    config, runtime = laptop(), Runtime(override(Machine(), vars(args)))
    schedule = replace(config.train, backbone_lr=None, warmup=30, least_steps=0)
    small = replace(schedule, epochs=args.small_epochs, lr=3e-3)
    large = replace(schedule, epochs=args.large_epochs, lr=2e-3)
    pasted = replace(schedule, epochs=args.pasted_epochs, lr=1e-3)
    with process_group(runtime.device), locked(args.output):
        run = Run(config, {}, None, runtime, args.output)
        coco, voc = read_training_images(args.data)
        epochs = [small.epochs, large.epochs, pasted.epochs]
        run.claim({"backbone": args.backbone, "epochs": epochs}, coco + voc)
        model = GeneralHeadTraining(args.backbone)
        runtime.place(model)
        fit(model, coco + voc, small, run, "small", images=SMALL)
        fit(model, coco, large, run, "large", images=LARGE)
        fit(model, paste_shapes(coco, args.output / "pasted"), pasted, run, "pasted", images=PASTED)
        if is_main_process():
            weights = {k: v.half().contiguous().cpu() for k, v in model.head.state_dict().items()}
            with atomic_write(args.output / "head.safetensors") as file:
                file.write(save(weights))
            log(f"The head is in {args.output / 'head.safetensors'}")


if __name__ == "__main__":
    main()
