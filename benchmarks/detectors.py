"""Our detectors beside their peers, at the papers' size and with random weights.

Inference goes from a decoded 640 x 480 image to its detections. A step goes from JPEG files to the
optimiser's update; ours also denoises, and has two more heads.
"""

import multiprocessing
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor

import oddspot
from benchmarks.commands import train_until
from benchmarks.timing import Row, Setting, in_turns, photographs, seconds, timed, write_dataset
from datasets.coco_classes import coco_classes
from datasets.loader import BatchSpec, collate, load_step
from datasets.ood import ID_CLASSES
from datasets.transforms import Augmentation, for_inference
from engine.build import build_model, build_ood_model
from engine.checkpoint import Checkpoint
from engine.config.common import Machine, Precision
from engine.config.ood import OodConfig
from engine.config.open_world import Config
from engine.runtime import Runtime
from engine.trainer import Trainer
from models.backbone import Normalize, scale_residual_init
from models.criterion import relative_targets
from models.ops.deform_attn import deform_attn
from models.ops.reference import deform_attn_reference
from util.batch import Batch, Step
from util.images import read_image
from util.process import tune_allocators

PRECISIONS: tuple[Precision, ...] = ("fp32", "bf16")
WARM_UP_STEPS, TIMED_STEPS = 2, 3


class Side:
    """Holds a detector's inputs, for one side of a comparison.

    On a GPU a step has the paper's 6 images at full size.
    """

    def __init__(self, setting: Setting, precision: Precision) -> None:
        self.setting = setting
        self.runtime = Runtime(Machine(device=setting.device, precision=precision))
        count, size = (6, (1333, 800)) if self.runtime.on_gpu else (2, (640, 480))
        self.samples = photographs(setting.folder, count)
        self.spec = BatchSpec([(sample, Augmentation(size)) for sample in self.samples], 1)
        self.image = read_image(self.samples[0].path)

    def batch(self) -> Batch:
        return load_step([self.spec])[0].to(self.runtime.device)


class Ours(Side):
    def __init__(self, setting: Setting, precision: Precision, ood: bool = False) -> None:
        super().__init__(setting, precision)
        config: Any = OodConfig() if ood else Config()
        classes = ID_CLASSES["voc"] if ood else coco_classes("mowod")
        self.model = build_ood_model(config, classes) if ood else build_model(config, classes, 1)
        record = {"precision": self.runtime.precision}
        path = setting.folder / "checkpoint.pt"
        self.stored = Checkpoint(
            path, config, {}, classes, 1, self.model.state_dict(), provenance=record
        )
        self.runtime.place(self.model)
        self.trainer = Trainer(self.model, config.train, self.runtime)

    def inference(self) -> Callable[[], object]:
        self.stored.save()
        machine = self.runtime.machine
        detector = oddspot.load(
            self.stored.path, device=machine.device, precision=machine.precision
        )
        return partial(detector, self.image)

    def step(self) -> None:
        """Makes one update as late in a run, when all of SR-VAE's losses are on."""
        self.trainer.step(load_step([self.spec]), Step(progress=0.9, lr_factor=1e-3))


class TransformersDetr(Side):
    def __init__(self, setting: Setting, precision: Precision, compiled: bool = False) -> None:
        import transformers  # slow to import

        super().__init__(setting, precision)
        library: Any = transformers
        config = library.DeformableDetrConfig(
            backbone_config=library.ResNetConfig(out_features=["stage2", "stage3", "stage4"]),
            num_queries=100,
            num_labels=81,
            with_box_refine=True,
            auxiliary_loss=True,
        )
        self.model = library.DeformableDetrForObjectDetection(config).to(self.runtime.device)
        for name, parameter in self.model.named_parameters():
            if "backbone" in name:  # as in ours, the stem and the first stage are frozen
                parameter.requires_grad_("stages." in name and "stages.0" not in name)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 2e-7, weight_decay=1e-4)
        self.normalize = Normalize().to(self.runtime.device)
        if compiled:  # the network; its loss has a Python matcher
            self.model.model.compile()

    @torch.no_grad()
    def infer(self) -> None:
        batch = collate([for_inference(self.image, self.samples[0], Config.images)])
        with self.runtime.autocast():
            outputs = self.model.eval()(self.normalize(batch.to(self.runtime.device)).contiguous())
        outputs.logits.sigmoid().flatten(1).topk(100).indices.cpu()

    def step(self) -> None:
        boxes, labels, _ = relative_targets(batch := self.batch())
        targets = [{"class_labels": a, "boxes": b} for a, b in zip(labels, boxes, strict=True)]
        with self.runtime.autocast():
            loss = self.model.train()(self.normalize(batch).contiguous(), labels=targets).loss
        loss.backward()
        nn.utils.clip_grad_norm_(self.trained, 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()


class TorchvisionRcnn(Side):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, "fp32")
        backbone = resnet_fpn_backbone(
            backbone_name="resnet50", weights=None, norm_layer=FrozenBatchNorm2d
        )
        for name, stage in backbone.body.items():
            scale_residual_init(stage if name.startswith("layer") else ())
        self.model = FasterRCNN(backbone, 21).to(self.runtime.device)
        self.optimizer = torch.optim.SGD(
            [p for p in self.model.parameters() if p.requires_grad], 2e-5, 0.9
        )

    @torch.no_grad()
    def infer(self) -> None:
        self.model.transform.min_size = (800,)
        self.model.eval()([to_tensor(self.image).to(self.runtime.device)])[0]["boxes"].cpu()

    def step(self) -> None:
        batch = self.batch()
        self.model.transform.min_size = (batch.images.shape[1],)
        boxes, labels, _ = batch.targets
        targets = [{"boxes": a, "labels": b + 1} for a, b in zip(boxes, labels, strict=True)]
        images = list(batch.images.permute(0, 3, 1, 2) / 255)
        losses = self.model.train()(images, targets)
        torch.stack(list(losses.values())).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def o1o(setting: Setting) -> Iterator[Row]:
    """Times O1O against transformers' Deformable DETR."""
    peer, ours = TransformersDetr(setting, "fp32"), [Ours(setting, kind) for kind in PRECISIONS]
    for title, works in (
        ("Inference", [peer.infer, *(side.inference() for side in ours)]),
        ("Training step", [peer.step, *(side.step for side in ours)]),
    ):
        theirs, *times = in_turns(works, setting.repeats)
        for precision, taken in zip(PRECISIONS, times, strict=True):
            yield Row(f"{title} in {precision}, against transformers in fp32", theirs, taken)


def _step_through_command(setting: Setting, precision: Precision, output: Path) -> float:
    """Returns the median time of a run's steps, by its own log. The first ones grow the heap."""
    side, steps = Side(setting, precision), WARM_UP_STEPS + TIMED_STEPS
    count, (_, short_side) = len(side.samples), side.spec.images[0][1].size
    data = write_dataset(setting.folder / f"{count} in a step", 2 * count, side.image.size)
    flags = [f"--benchmark={data}", "--preset=paper", f"--precision={precision}", "--no-crop"]
    flags += [f"--short-side={short_side}", f"--batch-size={count}", f"--steps={steps}"]
    train_until(setting, output, b"train: 100%", *flags, "--log-every=1")
    log = EventAccumulator(str(output / "task1/tensorboard/train")).Reload()
    rates = [event.value for event in log.Scalars("images_per_second")]
    return float(count / median(rates[WARM_UP_STEPS:]))


def training(setting: Setting) -> Iterator[Row]:
    """Times a step of `main_open_world.py`, with a new run in each round."""
    peer = TransformersDetr(setting, "fp32")
    for _ in range(WARM_UP_STEPS):
        peer.step()
    rounds = []
    for number in range(setting.repeats):
        ours = [
            _step_through_command(setting, precision, setting.folder / f"{precision}-{number}")
            for precision in PRECISIONS
        ]
        rounds.append([seconds(peer.step), *ours])
    theirs, *times = zip(*rounds, strict=True)
    for precision, step in zip(PRECISIONS, times, strict=True):
        yield Row(f"Step of the command in {precision}, against transformers in fp32", theirs, step)


def compiled(setting: Setting) -> Iterator[Row]:
    """Times O1O against that peer under torch.compile."""
    for precision in PRECISIONS:
        peer, ours = TransformersDetr(setting, precision, compiled=True), Ours(setting, precision)
        against = f"in {precision}, against compiled transformers in {precision}"
        yield timed(f"Inference {against}", [peer.infer, ours.inference()], setting.repeats)
        yield timed(f"Training step {against}", [peer.step, ours.step], setting.repeats)


def sr_vae(setting: Setting) -> Iterator[Row]:
    """Times SR-VAE against torchvision's Faster R-CNN."""
    peer, ours = TorchvisionRcnn(setting), Ours(setting, "auto", ood=True)
    against = f"in {ours.runtime.precision}, against torchvision's Faster R-CNN"
    yield timed(f"SR-VAE inference {against}", [peer.infer, ours.inference()], setting.repeats)
    yield timed(f"SR-VAE training step {against}", [peer.step, ours.step], setting.repeats)


def op(setting: Setting) -> Iterator[Row]:
    """Times deformable attention at 800 x 1066, with each point a few cells from its query."""
    shapes = [100, 134, 50, 67, 25, 34, 13, 17]
    device = Runtime(Machine(device=setting.device)).device
    levels = zip(shapes[::2], shapes[1::2], strict=True)
    centres = torch.cat(
        [torch.cartesian_prod(*(torch.arange(n) / n for n in hw)).flip(1) for hw in levels]
    )
    locations = centres[None, :, None, None, None] + 0.02 * torch.randn(1, len(centres), 8, 4, 4, 2)
    tensors = torch.randn(1, len(centres), 8, 32), locations, torch.rand(locations.shape[:-1])
    value, locations, weights = inputs = [x.to(device).requires_grad_() for x in tensors]
    grad = torch.randn(1, len(centres), 256, device=device)

    def run(function: Any, backward: bool) -> None:
        with torch.set_grad_enabled(backward):
            output = function(value, shapes, locations, weights)
        if backward:
            torch.autograd.grad(output, inputs, grad)

    for title, backward in (("forward", False), ("forward and backward", True)):
        works = [
            partial(run, function, backward) for function in (deform_attn_reference, deform_attn)
        ]
        yield timed(f"The op's {title}, against grid_sample", works, setting.repeats)


def _peak_gigabytes(side: Callable[..., Any], setting: Setting, precision: Precision) -> float:
    if setting.keep_memory:
        tune_allocators()
    detector = side(setting, precision)
    for _ in range(2):  # the second has the optimiser's moments
        detector.step()
    if detector.runtime.on_gpu:
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def memory(setting: Setting) -> Iterator[Row]:
    """Measures a step's peak memory, each in a new process whose whole peak counts."""
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        theirs = pool.submit(_peak_gigabytes, TransformersDetr, setting, "fp32").result()
        for precision in PRECISIONS:
            ours = pool.submit(_peak_gigabytes, Ours, setting, precision).result()
            yield Row(f"Peak memory of a step in {precision}, against fp32", [theirs], [ours], "GB")
