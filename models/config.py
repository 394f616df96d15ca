"""The models' settings. They stand apart from the models so that `--help` needs no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from util.config import require, require_at_least_zero, require_fraction, require_positive
from util.errors import UserError

BackboneName = Literal[
    "resnet50",
    "resnet18",
    "tiny",
    "dinov2_small",
    "dinov2_base",
    "dinov2_large",
    "dinov2_giant",
    "dinov2_small_reg",
    "dinov2_base_reg",
    "dinov2_large_reg",
    "dinov2_giant_reg",
]
Scoring = Literal["objectness", "paper", "sum", "max_class", "max_superclass", "sigmoid"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    method: Annotated[Literal["o1o", "prob", "plain"], "what tells unknown from known"] = "o1o"
    architecture: Annotated[
        Literal["dn_dab", "deformable"],
        "Deformable DETR with anchor boxes, box refinement and denoising, or without them",
    ] = "dn_dab"
    backbone: Annotated[BackboneName, "the detector's backbone"] = "resnet50"
    backbone_weights: Annotated[
        str, "dino (DINO's or DINOv2's own, which are self-supervised), a hub name, a file, or none"
    ] = "dino"
    fine_tune: Annotated[bool, "train DINOv2 too, at --backbone-lr"] = False
    width: Annotated[int, "channels of the transformer"] = 256
    heads: Annotated[int, "attention heads"] = 8
    levels: Annotated[int, "feature maps, from stride 8 on, or with DINOv2 14"] = 4
    points: Annotated[int, "samples for each head and level"] = 4
    encoder_layers: Annotated[int, "layers of the encoder"] = 6
    decoder_layers: Annotated[int, "layers of the decoder"] = 6
    feedforward: Annotated[int, "hidden channels of each layer"] = 1024
    queries: Annotated[int, "the most objects found in an image"] = 100
    dense_queries: Annotated[
        bool, "start the queries at a dense head's boxes (ours), not at learned anchors"
    ] = False
    general_head: Annotated[
        str,
        "a class-agnostic box head that finds the unknown objects, and that the dense head starts "
        "from: packaged, a file, or none. Under laptop, your own dataset takes the packaged one",
        "NAME|FILE",
    ] = "none"
    objectness: Annotated[bool, "add our class-agnostic objectness output"] = True
    # No flag: what finds the classes that the decoder was not trained on. See `taught_detr.py`.
    taught_by: Literal["none", "prototypes", "lesson_head"] = "none"

    def __post_init__(self) -> None:
        require_positive(self, "width heads points decoder_layers feedforward queries")
        require_at_least_zero(self, "encoder_layers")
        require(self, "levels", "from 1 to 8", lambda levels: 1 <= levels <= 8)
        if self.architecture == "deformable" or not self.backbone.startswith("dinov2"):
            allowed = "off without anchors and DINOv2; add --no-dense-queries"
            require(self, "dense_queries", allowed, lambda is_on: not is_on)
        if self.has_general_head and not self.fits_general_head:
            raise UserError(
                "the general head needs --dense-queries, --objectness, --width 96 and a frozen "
                "DINOv2; pass --general-head none"
            )
        if self.general_head == "packaged" and self.backbone != "dinov2_small":
            raise UserError(
                f"the packaged general head reads only dinov2_small, not {self.backbone}; pass "
                "--general-head none, or a file of scripts/train_general_head.py"
            )
        allowed = f"a multiple of 32 and of the {self.heads} heads"
        require(self, "width", allowed, lambda width: width % 32 == width % self.heads == 0)

    @property
    def has_general_head(self) -> bool:
        return self.general_head != "none"

    @property
    def fits_general_head(self) -> bool:
        """Tells whether this detector can be built on a general head."""
        return self.dense_queries and self.objectness and self.width == 96 and not self.fine_tune


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    class_weight: Annotated[float, "of the focal loss, and of its matching cost"] = 2.0
    l1_weight: Annotated[float, "of the boxes' L1 loss and cost"] = 5.0
    giou_weight: Annotated[float, "of the boxes' GIoU loss and cost"] = 2.0
    superclass_weight: Annotated[float, "of O1O's superclass loss"] = 2.0
    energy_weight: Annotated[float, "of PROB's objectness loss"] = 8e-4
    objectness_weight: Annotated[float, "of our objectness loss"] = 2.0
    detach_objectness: Annotated[
        bool, "keep our objectness output from changing the rest of the model"
    ] = True
    dropout: Annotated[float, "in the transformer"] = 0.1
    denoising_groups: Annotated[int, "noised copies of each target; 0 turns denoising off"] = 5
    label_noise: Annotated[float, "share of the copies that get a random class"] = 0.2
    box_noise: Annotated[float, "largest change of a copy's box, as a share of its size"] = 0.4
    denoise_superclass_per_layer: Annotated[
        bool, "take this loss from each layer; the release takes the last layer's every time"
    ] = False
    local_denoising_divisor: Annotated[
        bool, "average denoising losses within each device's batch, as the release does"
    ] = True

    def __post_init__(self) -> None:
        require_at_least_zero(
            self,
            "class_weight l1_weight giou_weight superclass_weight energy_weight "
            "objectness_weight denoising_groups",
        )
        require_fraction(self, "label_noise box_noise")
        require(self, "dropout", "at least 0 and below 1", lambda share: 0 <= share < 1)


@dataclass(frozen=True, kw_only=True)
class ProposalConfig:
    backbone: Annotated[BackboneName, "the network's backbone"] = "resnet50"
    backbone_weights: Annotated[str, "dino, a hub name, a file, or none"] = "timm/resnet50.tv_in1k"
    fine_tune: Annotated[bool, "train DINOv2 too"] = False
    width: Annotated[int, "channels of the feature pyramid"] = 256
    hidden: Annotated[int, "channels of the second stage"] = 1024
    finest_stride: Annotated[int, "of the pyramid: 4 or 8, or with DINOv2 14"] = 4
    levels: Annotated[int, "of the pyramid"] = 5
    anchor_scale: Annotated[float, "an anchor's side, in strides"] = 8.0
    anchor_samples: Annotated[int, "anchors drawn from each image, for each loss"] = 256
    per_level: Annotated[int, "boxes that pass from each level to the second stage"] = 2000
    region_samples: Annotated[int, "of those boxes drawn from each image, in training"] = 512
    pool: Annotated[int, "side of a box's pooled features"] = 7

    def __post_init__(self) -> None:
        require_positive(self, "width hidden levels anchor_scale per_level pool")
        require(self, "anchor_samples region_samples", "4 or more", lambda count: count >= 4)
