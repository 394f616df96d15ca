"""Settings of the OOD detectors. They stand apart so that `--help` needs no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from models.config import ProposalConfig
from util.config import require_at_least_zero, require_fraction, require_positive

OodMethod = Literal["sr_vae", "vos", "plain", "generalized_odin", "csi", "gan"]
OodScore = Literal[
    "sr_vae",
    "vos",
    "generalized_odin",
    "csi",
    "gan",
    "msp",
    "odin",
    "mahalanobis",
    "gram",
    "energy",
    "safe",
    "distance",
]


@dataclass(frozen=True)
class RcnnConfig(ProposalConfig):
    method: Annotated[OodMethod, "plain reports every post-hoc score, from one detector"] = "sr_vae"
    proposals: Annotated[int, "of an image, after NMS. Tests take half of --per-level"] = 1000
    foreground_share: Annotated[float, "the most of --region-samples that lie on objects"] = 0.25
    box_weight: Annotated[float, "of both stages' box losses"] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "proposals box_weight")
        require_fraction(self, "foreground_share")


@dataclass(frozen=True)
class SrVaeConfig:
    structure: Annotated[bool, "A: add each map's Laplacian-of-Gaussian response"] = True
    recurrent: Annotated[bool, "B: augment RoI features with the recurrent VAE"] = True
    cycle: Annotated[bool, "C: make virtual outliers with the cycle-consistent VAE"] = True
    recurrences: Annotated[int, "T, the recurrent VAE's steps"] = 3
    kl_weight: Annotated[float, "α, of their KL loss"] = 0.1
    generator_weight: Annotated[float, "λ, of the distance and cycle losses"] = 1.0
    distance: Annotated[float, "δ, wanted between a map and its outlier; 1.41 is unrelated"] = 1.0
    generator_start: Annotated[float, "share of the run before those two losses start"] = 0.5

    def __post_init__(self) -> None:
        require_positive(self, "recurrences")
        require_at_least_zero(self, "kl_weight generator_weight distance")
        require_fraction(self, "generator_start")


@dataclass(frozen=True)
class UncertaintyConfig:
    uncertainty_weight: Annotated[float, "τ, of the loss that tells objects from outliers"] = 0.1
    uncertainty_start: Annotated[float, "share of the run before it starts"] = 2 / 3

    def __post_init__(self) -> None:
        require_at_least_zero(self, "uncertainty_weight")
        require_fraction(self, "uncertainty_start")


@dataclass(frozen=True)
class BaselineConfig:
    queue: Annotated[int, "VOS: features kept for each class"] = 1000
    csi_weight: Annotated[float, "CSI: of the rotation loss, and of the contrastive one"] = 0.1
    gan_weight: Annotated[float, "GAN: of the loss that makes fakes' classes uniform"] = 0.1
    gan_width: Annotated[int, "GAN: channels of its finest layers"] = 64
    fit_images: Annotated[
        int | None, "Mahalanobis, Gram and distance: fit on so many training images, not all"
    ] = None
    safe_images: Annotated[int, "SAFE: training images to attack; 0 leaves SAFE out"] = 5000

    def __post_init__(self) -> None:
        require_positive(self, "queue gan_width fit_images")
        require_at_least_zero(self, "csi_weight gan_weight safe_images")
