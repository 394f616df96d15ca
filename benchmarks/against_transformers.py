"""Time our detector beside `transformers`' Deformable DETR of the same size, in fp32.

Both run in this process, in turn, with the same allocator settings and random weights. Inference
goes from resized 8-bit pixels to the 100 best detections. A step is the forward and backward pass,
clipping and AdamW; ours also denoises, and has the superclass and objectness heads.

example:
  python -m benchmarks.against_transformers
"""

import platform
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from datasets.coco_classes import coco_classes
from datasets.loader import collate
from datasets.transforms import Example
from engine.build import build_model
from engine.config import Config, Machine
from engine.devices import Hardware
from engine.optimisation import Optimisation
from evaluation.tables import markdown
from models.backbone import Normalize
from models.criterion import relative_targets
from models.layers import Linear
from util.batch import Batch, Step
from util.config import Parser
from util.process import keep_freed_memory

TARGETS = 8  # in each image; COCO has about 7


def random_batch(images: int, height: int, width: int) -> Batch:
    rng = np.random.default_rng(0)
    examples = []
    for _ in range(images):
        corners = np.sort(rng.uniform(0, (width, height), (TARGETS, 2, 2)), 1).reshape(-1, 4)
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        examples.append(Example(pixels, corners, rng.integers(0, 20, TARGETS)))
    return collate(examples)


class Ours:
    def __init__(self, hardware: Hardware) -> None:
        self.model = build_model(Config(), coco_classes("mowod"), 1).to(hardware.device)
        self.optimisation = Optimisation(self.model, Config().train, hardware)

    @torch.no_grad()
    def infer(self, batch: Batch) -> None:
        self.model.eval().detect(batch, "paper")

    def step(self, batch: Batch) -> None:
        self.model.train()
        self.optimisation.step([batch], Step())


class Peer:
    def __init__(self, hardware: Hardware) -> None:
        library: Any = transformers
        config = library.DeformableDetrConfig(
            backbone_config=library.ResNetConfig(out_features=["stage2", "stage3", "stage4"]),
            num_queries=100,
            num_labels=81,
            with_box_refine=True,
            auxiliary_loss=True,
        )
        self.model = library.DeformableDetrForObjectDetection(config).to(hardware.device)
        for name, parameter in self.model.named_parameters():
            if "backbone" in name:  # as in ours, the stem and the first stage are frozen
                parameter.requires_grad_("stages." in name and "stages.0" not in name)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 2e-5, weight_decay=1e-4)
        self.normalize = Normalize().to(hardware.device)

    @torch.no_grad()
    def infer(self, batch: Batch) -> None:
        outputs = self.model.eval()(self.normalize(batch).contiguous())
        outputs.logits.sigmoid().flatten(1).topk(100)

    def step(self, batch: Batch) -> None:
        boxes, labels, _ = relative_targets(batch)
        targets = [{"class_labels": a, "boxes": b} for a, b in zip(labels, boxes, strict=True)]
        self.model.train()(self.normalize(batch).contiguous(), labels=targets).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()


def seconds(work: Callable[[Batch], None], batch: Batch) -> float:
    start = time.perf_counter()
    work(batch)
    if batch.images.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def floor_seconds(work: Callable[[Batch], None], batch: Batch) -> float:
    """The time of the work's matrix arithmetic alone, at the best rate of a large product."""
    with FlopCounterMode(display=False) as counter:
        work(batch)
    layer, x = Linear(1024, 1024).to(batch.images.device), batch.images.new_ones(4096, 1024).float()
    with torch.no_grad():
        best = min(seconds(lambda _: layer(x), batch) for _ in range(10))
    return float(counter.get_total_flops()) / (2 * 4096 * 1024 * 1024) * best


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="after one warm-up (default: 5)")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="on both sides, let glibc return freed memory; our commands tell it not to",
    )
    args = parser.parse_args()
    if not args.default_allocator:
        keep_freed_memory()
    hardware = Hardware(Machine(args.device, "fp32"))
    sides = Peer(hardware), Ours(hardware)
    step_shape = (6, 800, 1333) if hardware.on_gpu else (2, 480, 640)
    table = [["Work", "transformers (s)", "oddspot (s)", "Ratio", "Our arithmetic floor (s)"]]
    for work, shape in (("infer", (1, 800, 1066)), ("infer", (1, 480, 640)), ("step", step_shape)):
        batch = random_batch(*shape).to(hardware.device)
        turns = range(args.repeats + 1)
        times = [[seconds(getattr(side, work), batch) for side in sides] for _ in turns]
        peer, ours = map(median, zip(*times[1:], strict=True))
        floor = floor_seconds(getattr(sides[1], work), batch)
        title = f"{work}, {' x '.join(map(str, shape))}"
        table.append([title, f"{peer:.3f}", f"{ours:.3f}", f"{peer / ours:.2f}x", f"{floor:.3f}"])
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    where = torch.cuda.get_device_name() if hardware.on_gpu else cpu
    print(f"{where}, {torch.get_num_threads()} threads, torch {torch.__version__}, ", end="")
    print(f"transformers {transformers.__version__}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
