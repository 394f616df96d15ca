"""SR-VAE (Wu and Deng, CVPR 2023): three modules that any two-stage detector can hold, and Faster
R-CNN with them. Equation numbers are those of the authors' slides, which give no layer sizes or
weights: those are ours, as docs/sr_vae.md lists. Maps are (B, C, h, w), RoI features (R, D)."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.faster_rcnn import FasterRCNN
from models.layers import Linear, by_rows
from models.ood_config import RcnnConfig, SrVaeConfig, UncertaintyConfig
from models.two_stage import RoIOutputs, TwoStage, energy_score
from models.vos import UncertaintyLoss, mean_scores
from util.batch import Batch

LOG_QUARTER = (  # Eq. 1: the top left of the symmetric 9 x 9 Laplacian of Gaussian
    (0, 1, 1, 2, 2),
    (1, 2, 4, 5, 5),
    (1, 4, 5, 3, 0),
    (2, 5, 3, -12, -24),
    (2, 5, 0, -24, -40),
)
LOG_GAIN = 128  # G multiplies noise by 72. A power of two keeps its sum at 0 in 16 bits
MAKE_ID, MAKE_OOD = 0, 1  # the generator's labels
LOSS_CELLS = 4096  # of each image and level, on which the generator's losses are estimated


def _deviation(x: Tensor) -> Tensor:
    """Returns exp(σ), kept within (0.018, 1): unbounded, it overflows or falls to 0."""
    return (2 * x.float().tanh() - 2).exp()


def _init_diagonal(layer: nn.Linear | nn.Conv2d, diagonal: float) -> None:
    """Sets a layer's weights to `diagonal` times the identity, and its bias to 0."""
    with torch.no_grad():
        layer.weight.copy_(diagonal * torch.eye(*layer.weight.shape[:2]).view_as(layer.weight))
        layer.get_parameter("bias").zero_()


class StructureEnhancement(nn.Module):
    """Part A joins a map with its Laplacian-of-Gaussian response.

    It starts as the identity, so a trained detector can take it.
    """

    kernel: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        mirror = torch.tensor([0, 1, 2, 3, 4, 3, 2, 1, 0])
        kernel = torch.tensor(LOG_QUARTER)[mirror][:, mirror] / LOG_GAIN
        self.register_buffer("kernel", kernel.repeat(channels, 1, 1, 1), persistent=False)
        self.psi = nn.Conv2d(2 * channels, channels, 1)
        _init_diagonal(self.psi, 1)

    def response(self, features: Tensor) -> Tensor:
        """Returns F * G, each channel filtered by the Laplacian of Gaussian."""
        return F.conv2d(features, self.kernel, padding=4, groups=len(self.kernel))

    def forward(self, features: Tensor) -> Tensor:
        """Returns E = Ψ([F, F * G]) of Eq. 2, without making the concatenated copy."""
        feature_weight, response_weight = self.psi.weight.chunk(2, 1)
        enhanced = F.conv2d(features, feature_weight, self.psi.bias)
        return enhanced.add_(F.conv2d(self.response(features), response_weight))


class RecurrentVAE(nn.Module):
    """Part B augments RoI features in T steps. At first, each step only adds a little noise."""

    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.phi_mu, self.phi_sigma, self.theta = (Linear(width, width) for _ in range(3))
        for layer, diagonal in ((self.phi_mu, 1), (self.phi_sigma, 0), (self.theta, 1)):
            _init_diagonal(layer, diagonal)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns H_1 to H_T as (T, R, D), their KL loss, and the mean of exp(σ)."""
        states, deviations = [features], []
        for _ in range(self.steps):  # Eq. 3
            deviation = _deviation(self.phi_sigma(states[-1]))
            latent = self.phi_mu(states[-1]) + torch.randn_like(deviation) * deviation
            states.append(self.theta(latent).relu())
            deviations.append(deviation.detach().sum() / max(deviation.numel(), 1))
        augmented = torch.stack(states[1:])
        log_q, log_p = augmented.float().log_softmax(-1), features.detach().float().log_softmax(-1)
        kl = (log_q.exp() * (log_q - log_p)).sum() / max(self.steps * len(features), 1)  # Eq. 4
        return augmented, kl, torch.stack(deviations).mean()


def _standardise(cells: Tensor) -> Tensor:
    """Gives each image and channel of (B, h·w, C) cells a mean of 0 and a variance of 1."""
    as_map = cells.float()[:, None].permute(0, 3, 1, 2)
    # Not F.group_norm, which refuses a map of one cell.
    return torch.group_norm(as_map, cells.shape[2]).permute(0, 2, 3, 1)[:, 0]


def _cells(features: Tensor) -> Tensor:
    """Returns a map's cells as (B, h·w, C), detached."""
    return features.detach().permute(0, 2, 3, 1).flatten(1, 2)


def _labelled(cells: Tensor, label: int) -> Tensor:
    """Returns F̂ of Eq. 5: each cell with a one-hot label appended."""
    one_hot = torch.eye(2, dtype=cells.dtype, device=cells.device)[label]
    return torch.cat([cells, one_hot.expand(*cells.shape[:2], 2)], -1)


def _unit_scale(cells: Tensor) -> Tensor:
    """Gives the cells a mean square of 1. Centring them would remove the noise that they share."""
    cells = cells.float()
    return cells * (cells.square().mean() + 1e-3).rsqrt()


class CycleVAE(nn.Module):
    """Part C generates a virtual OOD map from an in-distribution one.

    Every layer is 1 x 1, so it works on rows of cells. It gives the maps no gradient.
    """

    def __init__(self, channels: int, distance: float) -> None:
        super().__init__()
        self.distance = distance
        # Not the identity: from there it never leaves, and its outliers would be mere copies.
        self.w_mu, self.w_sigma = Linear(channels + 2, channels), Linear(channels + 2, channels)
        _init_diagonal(self.w_sigma, 0)
        self.decoder = nn.Sequential(
            Linear(channels, channels), nn.ReLU(), Linear(channels, channels)
        )

    def grouped(self, cells: Tensor) -> Tensor:
        """Returns the cells with a row for each group that is standardised together: an image."""
        return cells

    def standardise(self, cells: Tensor) -> Tensor:
        return _standardise(self.grouped(cells)).reshape(cells.shape)

    def generate(self, cells: Tensor, label: int) -> Tensor:
        """Returns the cells that Eq. 5 generates for a label, standardised.

        Standardising stops the generator from meeting δ by a shift or a rescale.
        """

        def decode(cells: Tensor) -> Tensor:
            labelled = _labelled(cells, label)
            deviation = _deviation(self.w_sigma(labelled))
            latent = torch.addcmul(self.w_mu(labelled), torch.randn_like(deviation), deviation)
            return torch.add(latent, self.decoder(latent))

        return _standardise(by_rows(decode, cells))

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns L_dis, L_cycle and the distance d, each averaged over the levels."""
        terms = []
        for cells in map(_cells, maps):
            if cells.shape[1] > LOSS_CELLS:
                cells = cells[:, torch.randperm(cells.shape[1], device=cells.device)[:LOSS_CELLS]]
            inlier = self.standardise(cells)
            outlier = self.generate(inlier, MAKE_OOD)
            d = (outlier - inlier).abs().mean() / (inlier.abs().mean() + 1e-6)
            # Eq. 6. A flat map has no scale to be distant on, and would swamp the others.
            dis = (d - self.distance).abs() * (inlier.abs().mean() > 1e-3)
            cycle = (self.generate(outlier, MAKE_ID) - inlier).abs().mean()  # Eq. 7
            terms.append(torch.stack([dis, cycle, d.detach().clamp(max=2)]))
        dis, cycle, d = torch.stack(terms).mean(0)
        return dis, cycle, d

    @torch.no_grad()
    def outlier_map(self, features: Tensor) -> Tensor:
        """Returns the virtual OOD map O, with the input's mean and deviation in each channel."""
        cells = _cells(features).float()
        mean, inlier = self.grouped(cells).mean(1, keepdim=True), self.standardise(cells)
        deviation = self.grouped(cells * inlier).mean(1, keepdim=True)
        outlier = torch.addcmul(mean, self.generate(inlier, MAKE_OOD), deviation).to(features.dtype)
        return torch.unflatten(outlier, 1, features.shape[2:]).permute(0, 3, 1, 2)


class SharedNoiseVAE(CycleVAE):
    """Part C with one ε for all cells of a map, so that each image gives other outliers.

    Noise that is drawn for each cell is lost in RoIAlign. That leaves one fixed change of the
    channels, which the box head learns to recognise within a few steps.
    """

    def __init__(self, channels: int, distance: float) -> None:
        super().__init__(channels, distance)
        _init_diagonal(self.w_mu, 1)  # the noise alone then gives a distance of about 1
        _init_diagonal(cast(Linear, self.decoder[-1]), 0)

    def grouped(self, cells: Tensor) -> Tensor:
        """Returns the whole batch as one group."""
        return cells.flatten(0, 1)[None]

    def generate(self, cells: Tensor, label: int) -> Tensor:
        labelled = _labelled(cells, label)
        # The cycle loss works against noise, so exp(σ) stays within (1, e) times μ's scale.
        deviation = ((1 + self.w_sigma(labelled).float().tanh()) / 2).exp()
        noise = torch.randn_like(deviation[:, :1])
        latent = torch.addcmul(_unit_scale(self.w_mu(labelled)), noise, deviation)
        return _unit_scale(latent + self.decoder(latent))


class RankingLoss(nn.Module):
    """Ranks each object's energy above that of its own outlier, by a margin.

    VOS's loss asks for one threshold between all objects and all outliers. Against hard outliers
    that flattens the objects' energies, which are what tells them from real OOD objects.
    """

    def __init__(self, margin: float) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, inliers: Tensor, outliers: Tensor) -> Tensor:
        return F.softplus(outliers - inliers + self.margin).sum() / max(len(inliers), 1)


class Plugin(nn.Module):
    """Holds the three parts and their losses, for a detector whose `enhance` calls this one's."""

    def __init__(
        self, host: RcnnConfig, uncertainty: UncertaintyConfig, config: SrVaeConfig
    ) -> None:
        super().__init__()
        self.config, self.uncertainty_config = config, uncertainty
        self.structure = StructureEnhancement(host.width) if config.structure else None
        self.recurrent = RecurrentVAE(host.hidden, config.recurrences) if config.recurrent else None
        generator = SharedNoiseVAE if config.shared_noise else CycleVAE
        self.generator = generator(host.width, config.distance) if config.cycle else None
        loss = RankingLoss(config.ranking_margin) if config.ranking_margin else UncertaintyLoss()
        self.uncertainty = loss.requires_grad_(config.cycle)

    def enhance(self, maps: list[Tensor]) -> list[Tensor]:
        return [self.structure(features) for features in maps] if self.structure else maps

    def outlier_features(self, host: TwoStage, maps: list[Tensor], rois: Tensor) -> Tensor:
        """Returns P_ood: the box head's features of the RoIs on the virtual OOD maps."""
        assert self.generator
        with torch.no_grad():  # through A too, or the missing structure would give O away
            pooled = host.pool(self.enhance([*map(self.generator.outlier_map, maps)]), rois)
        _, features = host.box_head(pooled)
        return features

    def forward(
        self, host: TwoStage, outputs: RoIOutputs, progress: float, known: int
    ) -> dict[str, Tensor]:
        """Returns the terms of Eq. 8: L_in + λ·(L_dis + L_cycle) + τ·L_uncertainty.

        The energy is taken over the first `known` classes, which have had box labels.
        """
        losses = dict(outputs.losses)
        if self.recurrent:
            losses |= self.recurrent_losses(self.recurrent, host, outputs)
        if self.generator:
            losses |= self.outlier_losses(self.generator, host, outputs, progress, known)
        return losses

    def recurrent_losses(
        self, recurrent: RecurrentVAE, host: TwoStage, outputs: RoIOutputs
    ) -> dict[str, Tensor]:
        """Returns Eq. 4's KL loss, and gives the augmented features half of the class loss."""
        augmented, kl, deviation = recurrent(outputs.features)
        logits = host.classify(augmented.flatten(0, 1))
        loss = host.class_loss(logits, outputs.labels.repeat(len(augmented)))
        return {
            "class": outputs.losses["class"] / 2,
            "augmented_class": loss / 2,
            "kl": self.config.kl_weight * kl,
            "watch/deviation": deviation,
        }

    def outlier_losses(
        self, generator: CycleVAE, host: TwoStage, outputs: RoIOutputs, progress: float, known: int
    ) -> dict[str, Tensor]:
        """Returns the generator's losses and the uncertainty loss. Each is 0 until its start."""
        dis = cycle = d = uncertainty = outputs.logits.new_zeros(())
        foreground = outputs.foreground()
        inliers = energy_score(outputs.logits[foreground, :known])
        outliers = inliers[:0]
        if progress >= self.config.generator_start:
            dis, cycle, d = generator(outputs.maps)
        if progress >= self.uncertainty_config.uncertainty_start:
            features = self.outlier_features(host, outputs.maps, outputs.rois[foreground])
            outliers = energy_score(host.classify(features)[:, :known])
            uncertainty = self.uncertainty(inliers, outliers)
        return {
            "distance": self.config.generator_weight * dis,
            "cycle": self.config.generator_weight * cycle,
            "uncertainty": self.uncertainty_config.uncertainty_weight * uncertainty,
            "watch/distance": d,
        } | mean_scores(inliers, outliers)


class SRVAE(FasterRCNN):
    """Trains Faster R-CNN with the three parts, and scores its detections by their energy."""

    find_unused_parameters = True

    def __init__(
        self, config: RcnnConfig, classes: int, uncertainty: UncertaintyConfig, sr_vae: SrVaeConfig
    ) -> None:
        super().__init__(config, classes, ["sr_vae"])
        self.plugin = Plugin(config, uncertainty, sr_vae)

    def enhance(self, maps: list[Tensor]) -> list[Tensor]:
        return self.plugin.enhance(maps)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.plugin.forward(self, self.training_pass(batch), batch.progress, self.classes)

    def panels(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the channel means of |F * G| and |O| on the finest level, as (B, h, w) each."""
        features = self.feature_maps(self.backbone_maps(batch))[0]
        panels = {}
        if self.plugin.structure:
            panels["structure map"] = self.plugin.structure.response(features)
        if self.plugin.generator:
            panels["virtual OOD map"] = self.plugin.generator.outlier_map(features)
        return {name: panel.float().abs().mean(1) for name, panel in panels.items()}
