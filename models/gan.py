"""GAN synthesis (Lee et al., 2018): the detector learns to be undecided on generated images."""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.faster_rcnn import FasterRCNN
from models.ood_config import BaselineConfig, RcnnConfig
from models.two_stage import boxes_to_rois
from util.batch import Batch, Step
from util.distributed import all_reduce, world_size

SIDE, NOISE = 100, 100
REALS_PER_FAKE, FAKE_PROPOSALS = 8, 64
GENERATOR, DISCRIMINATOR = 0, 1  # their places in an Adversary


def uniformity_loss(foreground_logits: Tensor) -> Tensor:
    """Returns KL(uniform ‖ softmax), averaged over the rows."""
    rows, classes = foreground_logits.shape
    return -(foreground_logits.log_softmax(1).mean(1) + math.log(classes)).sum() / max(rows, 1)


class GanDetector(FasterRCNN):
    """Trains Faster R-CNN to give uniform class probabilities on an `Adversary`'s images."""

    def __init__(self, config: RcnnConfig, classes: int, baselines: BaselineConfig) -> None:
        super().__init__(config, classes, ["gan"])
        self.baselines = baselines

    def fake_loss(self, fakes: Tensor, like: Batch) -> Tensor:
        """Returns the uniformity loss of (n, 3, 100, 100) images in [-1, 1], at a batch's size."""
        height, width = like.images.shape[1:3]
        pixels = F.interpolate(127.5 * (fakes.float() + 1), (height, width), mode="bilinear")
        sizes = like.sizes.amax(0).expand(len(fakes), 2)
        batch = like._replace(images=pixels.permute(0, 2, 3, 1), sizes=sizes, unpadded_sizes=None)
        maps = self.enhanced_maps(batch)
        with torch.no_grad():
            proposals = self.rpn.propose(self.rpn(maps), sizes)
        rois = boxes_to_rois([boxes[:FAKE_PROPOSALS] for boxes in proposals])
        logits = self.classify(self.roi_features(maps, rois))
        return self.baselines.gan_weight * uniformity_loss(logits[:, :-1])

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.fakes is not None, "an Adversary must run before each step"
        return self.training_pass(batch).losses | {"uniformity": self.fake_loss(batch.fakes, batch)}


def _norm(channels: int) -> nn.Module:
    return nn.BatchNorm2d(channels, track_running_stats=False)


def _dcgan(width: int) -> tuple[nn.Sequential, nn.Sequential]:
    """Returns a generator and a discriminator, with maps 6, 12, 25, 50 and 100 wide."""
    widths = [width, 2 * width, 4 * width, 8 * width]
    generator = nn.Sequential(nn.ConvTranspose2d(NOISE, widths[-1], 6, bias=False))
    for index, (inputs, outputs) in enumerate(pairwise([*widths[::-1], 3])):
        grow = nn.ConvTranspose2d(
            inputs, outputs, 4, 2, 1, output_padding=int(index == 1), bias=False
        )
        generator += nn.Sequential(_norm(inputs), nn.ReLU(), grow)
    discriminator = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2))
    for inputs, outputs in pairwise(widths):
        shrink = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
        discriminator += nn.Sequential(shrink, _norm(outputs), nn.LeakyReLU(0.2))
    generator.append(nn.Tanh())
    discriminator.append(nn.Conv2d(widths[-1], 1, 6, bias=False))
    for weight in (*generator.parameters(), *discriminator.parameters()):
        if weight.ndim == 4:
            nn.init.normal_(weight, std=0.02)
    return generator, discriminator


def _real_images(batch: Batch) -> Tensor:
    """Returns a batch's images without their padding, as (B, 3, 100, 100) in [-1, 1]."""
    images = [
        image[:height, :width].permute(2, 0, 1)[None] / 127.5 - 1
        for image, (width, height) in zip(batch.images, batch.sizes.tolist(), strict=True)
    ]
    return torch.cat([F.interpolate(x, SIDE, mode="bilinear", antialias=True) for x in images])


class Adversary:
    """Updates the GAN before each of the detector's steps, and gives each batch its fakes."""

    def __init__(self, detector: GanDetector) -> None:
        self.detector = detector
        self.networks = nn.ModuleList(_dcgan(detector.baselines.gan_width)).to(detector.device)
        self.optimizers = [
            torch.optim.Adam(network.parameters(), lr=1e-3, betas=(0.5, 0.999))
            for network in self.networks
        ]

    def state_dict(self) -> list[dict[str, Any]]:
        return [self.networks.state_dict(), *(adam.state_dict() for adam in self.optimizers)]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        self.networks.load_state_dict(states[0])
        for adam, state in zip(self.optimizers, states[1:], strict=True):
            adam.load_state_dict(state)

    def _update(self, index: int, loss: Tensor) -> None:
        """Takes one step of the generator or the discriminator. The detector gets no gradient."""
        weights = list(self.networks[index].parameters())
        for weight, grad in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = all_reduce(grad.contiguous()) / world_size()
        self.optimizers[index].step()

    def __call__(self, batches: list[Batch], step: Step) -> tuple[list[Batch], dict[str, Tensor]]:
        generator, discriminator = self.networks
        reals = torch.cat([_real_images(batch) for batch in batches])
        fakes = generator(torch.randn(len(reals), NOISE, 1, 1, device=reals.device))
        real_loss = F.softplus(-discriminator(reals))
        discriminator_loss = (real_loss + F.softplus(discriminator(fakes.detach()))).mean()
        self._update(DISCRIMINATOR, discriminator_loss)

        counts = [math.ceil(len(batch.images) / REALS_PER_FAKE) for batch in batches]
        fakes_by_batch = fakes[: sum(counts)].split(counts)
        generator_loss = F.softplus(-discriminator(fakes)).mean()  # the non-saturating loss
        uniformity = self.detector.fake_loss(fakes_by_batch[0], batches[0])
        self._update(GENERATOR, generator_loss + uniformity)

        batches = [
            batch._replace(fakes=batch_fakes.detach())
            for batch, batch_fakes in zip(batches, fakes_by_batch, strict=True)
        ]
        watched = {"watch/discriminator": discriminator_loss, "watch/generator": generator_loss}
        return batches, watched
