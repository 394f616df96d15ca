"""Settings of the OOD detectors. They stand apart so that `--help` needs no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from models.config import ProposalConfig
from util.config import require_at_least_zero, require_fraction, require_positive
from util.structures import CLIP

OodMethod = Literal["sr_vae", "vos", "plain", "generalized_odin", "csi", "gan"]
# The scores that need no training, from models/ood_scores.py. `--method plain` reports them all.
PostHocName = Literal["msp", "odin", "mahalanobis", "gram", "energy", "safe", "distance"]
OodScore = Literal["sr_vae", "vos", "generalized_odin", "csi", "gan", PostHocName]
POST_HOC_SCORES: tuple[PostHocName, ...] = get_args(PostHocName)


@dataclass(frozen=True, kw_only=True)
class RcnnConfig(ProposalConfig):
    method: Annotated[OodMethod, "plain reports every post-hoc score, from one detector"] = "sr_vae"
    proposals: Annotated[int, "of an image, after NMS. Tests take half of --per-level"] = 1000
    train_proposals: Annotated[int | None, "the same in training, if it differs"] = None
    anchor_octaves: Annotated[int, "sizes of anchor on each level, each twice the last"] = 1
    nms_iou: Annotated[float, "the largest overlap of two detections of a class"] = 0.5
    foreground_share: Annotated[float, "the most of --region-samples that lie on objects"] = 0.25
    box_weight: Annotated[float, "of both stages' box losses"] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "proposals train_proposals anchor_octaves box_weight")
        require_fraction(self, "foreground_share nms_iou")

    @property
    def is_pretrained(self) -> bool:
        return self.backbone_weights.lower() != "none"


@dataclass(frozen=True, kw_only=True)
class SrVaeConfig:
    structure: Annotated[bool, "A: add each map's Laplacian-of-Gaussian response"] = True
    recurrent: Annotated[bool, "B: augment RoI features with the recurrent VAE"] = True
    cycle: Annotated[bool, "C: make virtual outliers with the cycle-consistent VAE"] = True
    recurrences: Annotated[int, "T, the recurrent VAE's steps"] = 3
    kl_weight: Annotated[float, "α, of their KL loss"] = 0.1
    generator_weight: Annotated[float, "λ, of the distance and cycle losses"] = 1.0
    distance: Annotated[float, "δ, wanted between a map and its outlier; 1.41 is unrelated"] = 1.0
    generator_start: Annotated[float, "share of the run before those two losses start"] = 0.5
    shared_noise: Annotated[
        bool, "C: draw one ε for all cells of a map, which pooling cannot average. Presets set it"
    ] = False
    ranking_margin: Annotated[
        float,
        "the uncertainty loss ranks each object's energy so far above its outlier's; 0 takes VOS's "
        "loss. Presets set 2",
    ] = 0.0

    def __post_init__(self) -> None:
        require_positive(self, "recurrences")
        require_at_least_zero(self, "kl_weight generator_weight distance ranking_margin")
        require_fraction(self, "generator_start")


@dataclass(frozen=True, kw_only=True)
class UncertaintyConfig:
    uncertainty_weight: Annotated[float, "τ, of the loss that tells objects from outliers"] = 0.1
    uncertainty_start: Annotated[float, "share of the run before it starts"] = 2 / 3

    def __post_init__(self) -> None:
        require_at_least_zero(self, "uncertainty_weight")
        require_fraction(self, "uncertainty_start")


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class IncrementalConfig:
    distil: Annotated[bool, "keep stage 2 close to the detector of stage 1"] = True
    distil_weight: Annotated[float, "a, of the distilled logits and boxes"] = 0.2
    warp: Annotated[bool, "in stage 2, train the warp layer on the stores alone"] = True
    warp_every: Annotated[int, "steps between its updates"] = 20
    stored_images: Annotated[int, "of each class, for the warp layer and for stage 3"] = 10
    stored_features: Annotated[int, "RoIs of each class in one update of the warp layer"] = 100
    rehearsal: Annotated[
        Literal["fresh", "store", "none"],
        "stage 3's images: drawn from all training images, with all their labels, as iOD's release "
        "does; those of the store, if the old data is gone; or no stage 3",
    ] = "fresh"

    def __post_init__(self) -> None:
        require_positive(self, "warp_every stored_images stored_features")
        require_fraction(self, "distil_weight")


@dataclass(frozen=True, kw_only=True)
class VocabularyConfig:
    encoder: Annotated[
        str,
        "embeds class names and regions: a CLIP model's hub name or folder; examples, which is "
        "DINOv2 with a few crops for each class; drawn, on scenes; or none",
    ] = CLIP
    class_vectors: Annotated[
        str | None, "in place of the encoder's: a run's class_vectors.npz, or OCA's .npy", "FILE"
    ] = None
    regions: Annotated[
        str | None, "in place of ours: the folder of the authors' coco_props.tar.gz", "DIR"
    ] = None
    tags: Annotated[
        str | None, 'in place of COCO\'s captions: JSON of {"image id": ["class", ...]}', "FILE"
    ] = None
    rkd: Annotated[bool, "stage 2, and on: distil the regions' embeddings"] = True
    pis: Annotated[bool, "stage 3: learn from the images' tags"] = True
    weight_transfer: Annotated[bool, "keep stage 3 from undoing stage 2"] = True
    rkd_weight: Annotated[float, "of both distillation losses"] = 15.0
    pis_weight: Annotated[float, "of the tags' loss"] = 0.1
    caption_batch: Annotated[int, "tagged images in a step of stage 3, beside the others"] = 32
    caption_scale: Annotated[float, "their size, as a share of --short-side"] = 0.5

    def __post_init__(self) -> None:
        require_positive(self, "caption_batch caption_scale")
        require_at_least_zero(self, "rkd_weight pis_weight")
