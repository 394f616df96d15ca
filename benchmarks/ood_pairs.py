"""Compare SR-VAE with energy, with VOS and with itself without each part, in pairs.

The backbone is frozen, and its maps are cached. For each seed, one detector is trained above them.
Every method then continues from that detector, for the same steps on the same images, and is
scored by its energy under the OOD protocol. Intervals are of the paired differences, from a
bootstrap over both images and seeds. A second call reuses the runs that have finished.

examples:
  python -m benchmarks.ood_pairs --checkpoint runs/scenes/plain --output runs/pairs
  python -m benchmarks.ood_pairs --data /datasets --domains aquarium.yaml --output runs/pairs
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cached_maps import CachedMaps
from benchmarks.ood_images import Images, photographs, scenes
from benchmarks.ood_outliers import outlier_points, plot_outliers
from benchmarks.paired import Result, pair_tables
from engine.build import build_ood_model, take_weights
from engine.checkpoint import load_ood_checkpoint
from engine.config.common import Machine
from engine.config.ood import OodConfig
from engine.config.ood_presets import make_ood_config
from engine.runtime import Runtime
from engine.storage import load, save
from evaluation.ood import ConfidentDetections
from evaluation.tables import show_tables
from models.faster_rcnn import FasterRCNN
from models.pretrained import Weights
from util.config import Parser, override_sections, to_flat_dict
from util.errors import UserError, one_line_errors
from util.files import digest, read_json, write_json
from util.process import log, tune_allocators
from util.structures import annotation_digest

METHODS: dict[str, dict[str, Any]] = {
    "energy": {"method": "plain"},
    "vos": {"method": "vos"},
    "sr_vae-0.1.0": {"shared_noise": False, "ranking_margin": 0.0},
    "sr_vae": {},
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "no-structure": {"structure": False},
    "no-recurrent": {"recurrent": False},
    "no-cycle": {"cycle": False},
    "no-shared-noise": {"shared_noise": False},
    "no-ranking": {"ranking_margin": 0.0},
}
PLOTTED = ("vos", "sr_vae-0.1.0", "sr_vae")
PHOTOGRAPH_SIZE = (320, 256)
RESNET = {  # `tiny`'s head, on the last two stages of the paper's backbone
    "backbone": "resnet50",
    "backbone_weights": OodConfig.model.backbone_weights,
    "width": 64,
    "hidden": 256,
    "finest_stride": 16,
    "levels": 1,
    "anchor_scale": 3.0,
    "anchor_octaves": 3,
    "per_level": 160,
    "proposals": 32,
    "foreground_share": 0.5,
}
BASE = {"method": "plain", "batch_size": 16, "lr": 3e-3, "warmup": 20}
LATER = BASE | {"method": "sr_vae", "lr": 1.5e-3, "warmup": 10}
STARTS = {"generator_start": 0.0, "uncertainty_start": 0.1}  # the base has done the waiting


class Comparison:
    """Trains and scores detectors on one set of images, and keeps each result in `folder`."""

    def __init__(
        self, config: OodConfig, images: Images, maps: CachedMaps, steps: list[int], folder: Path
    ) -> None:
        self.config, self.images, self.maps = config, images, maps
        self.base_flags = BASE | {"steps": steps[0]}
        self.later_flags = LATER | STARTS | {"steps": steps[1]}
        data = [annotation_digest(samples) for samples in images.lists()]
        settings = [to_flat_dict(config), self.base_flags, self.later_flags, maps.digest, data]
        self.folder = folder / digest(settings)

    def train(self, flags: Mapping[str, Any], seed: int, start: Weights) -> FasterRCNN:
        config = override_sections(self.config, flags)
        torch.manual_seed(seed)
        model = build_ood_model(config, self.images.classes)
        self.maps.attach(model)
        model.load_state_dict(start, strict=False)
        self.maps.fit(model, self.images.train, config.train, 2 * seed + bool(start))
        return model

    def base(self, seed: int) -> Weights:
        """Returns the trained weights of the detector that the seed's methods continue from."""
        path = self.folder / f"base-{seed}.pt"
        if not path.exists():
            named = self.train(self.base_flags, seed, {}).named_parameters()
            save(path, {"model": {name: x.detach() for name, x in named if x.requires_grad}})
        return dict(load(path)["model"])

    def score(self, model: FasterRCNN) -> Result:
        """Returns the mAP, and the energy and the image of each detection that reaches θ."""
        classes, test, ood = self.images.classes, self.images.test, self.images.ood
        detected = self.maps.detect(model, test, classes)
        curves = detected.curves()
        theta = curves.confidence_threshold(len(test)) or 1.0
        sets = [detected, *(self.maps.detect(model, samples, classes) for samples in ood.values())]
        scores = [ConfidentDetections(found, theta).scores("energy") for found in sets]
        return {
            "map": curves.mean_ap(np.ones(len(test))),
            "theta": theta,
            "energies": [side.values.tolist() for side in scores],
            "images": [side.image.tolist() for side in scores],
        }

    def result(self, name: str, seed: int) -> Result:
        path = self.folder / f"{name}-{seed}.json"
        if not path.exists():
            log(f"seed {seed}: {name}")
            flags = self.later_flags | (METHODS | ABLATIONS)[name]
            model = self.train(flags, seed, self.base(seed))
            result = self.score(model)
            if name in PLOTTED:
                result["points"] = outlier_points(model, self.maps, self.images, result["theta"])
            write_json(path, result)
        return dict(read_json(path))


def get_parser() -> Parser:
    parser = Parser(__doc__)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--checkpoint", type=Path, help="a run on scenes, to take its backbone")
    source.add_argument("--data", help="holds VOCdevkit/, coco/ and openimages/; takes ResNet-50")
    add("--domains", type=Path, nargs="*", default=[], help="further datasets of OOD photographs")
    add("--also-known", nargs="*", default=[], help="their classes that are VOC's by another name")
    add("--tuning", action="store_true", help="score the photographs that are kept for tuning")
    add("--ablations", nargs="*", choices=ABLATIONS, default=[*ABLATIONS], help="default: all")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add("--steps", type=int, nargs=2, default=[450, 120], help="of the detector, and of a method")
    add("--output", type=Path, required=True)
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args, start = get_parser().parse_args(argv), None
    if min(args.steps) < 1 or min(args.seeds) < 0:
        raise UserError("--steps must be above 0, and --seeds 0 or more")
    tune_allocators()
    if args.checkpoint:
        start = load_ood_checkpoint(args.checkpoint)
        if start.config.data.benchmark != "scenes":
            raise UserError(f"{args.checkpoint} is not a run on scenes; for VOC, pass --data")
        config = make_ood_config({}, start)
        images, size = scenes(config.data), (config.images.short_side,) * 2
    else:
        data = {"benchmark": "voc", "data": args.data, "subset": True, "held_out": 0.12}
        config = override_sections(make_ood_config(data | {"preset": "tiny"}), RESNET)
        images = photographs(config.data, args.domains, args.also_known, args.tuning)
        size = PHOTOGRAPH_SIZE
    model = build_ood_model(config, images.classes)
    take_weights(model, start, config)
    maps = CachedMaps(model, images.lists(), size, Runtime(Machine()))

    comparison = Comparison(config, images, maps, args.steps, args.output)
    names = [*METHODS, *args.ablations]
    runs = [{name: comparison.result(name, seed) for name in names} for seed in args.seeds]
    plot_outliers(args.output / "outliers.png", {name: runs[0][name]["points"] for name in PLOTTED})
    sizes = {name: len(samples) for name, samples in images.ood.items()}
    note = f"{len(images.test)} ID images; OOD images: {sizes}; seeds {args.seeds}"
    show_tables(args.output, pair_tables(runs, len(images.test), sizes), note, [])


if __name__ == "__main__":
    main()
