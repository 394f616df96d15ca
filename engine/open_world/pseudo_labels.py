"""The pseudo-label stage: maps, a proposal network trained on the known boxes, and its boxes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from datasets.pseudo_labels import (
    NO_PROPOSALS,
    Proposals,
    read_proposals,
    with_pseudo_labels,
    write_proposals,
)
from engine.checks import image_digests
from engine.config.open_world import Config
from engine.features import fit_statistics
from engine.infer import infer
from engine.open_world.geometry_maps import cue_images, geometry_source
from engine.preflight import preflight
from engine.run import Run, once
from engine.storage import load, save
from engine.train import derived_seed, fit
from evaluation.figures import draw_pseudo_labels
from models.deformable_detr import DeformableDETR
from models.general_detr import GeneralDETR
from models.geometry import STATISTICS
from models.pretrained import load_pretrained
from models.proposals import ProposalNetwork
from util.batch import Batch
from util.distributed import broadcast
from util.errors import UserError
from util.files import cache_folder, digest
from util.process import is_main_process, log
from util.structures import ClassSplit, Sample, annotation_digest

VERSION = 2  # of the cached proposals: raise it with any change to how they are made
FILE_NAME = "pseudo_labels.json"


def _new_network(config: Config) -> ProposalNetwork:
    torch.manual_seed(derived_seed(config.run.seed, "proposal network"))
    network = ProposalNetwork(config.proposals, STATISTICS[config.pseudo.cue])
    weights = config.proposals.backbone_weights
    load_pretrained(network.backbone, weights, "--proposal-backbone-weights")
    return network


def _train_and_propose(
    run: Run[Config], network: ProposalNetwork, maps: list[Sample]
) -> list[Proposals]:
    config = run.config
    recolour = config.images.recolour and config.pseudo.cue == "rgb"
    images = replace(config.images, train_sides=(), crop=False, recolour=recolour)
    usable = [s.select((s.boxes[:, 2:] - s.boxes[:, :2]).min(1) >= 1) for s in maps]
    usable = [sample for sample in usable if len(sample.labels) and min(sample.size) >= 32]
    if not usable:
        raise UserError("no training image has a known box to learn proposals from; use --cue none")
    fit(network, usable, config.train_proposals, run, "proposals", images=images)

    def propose(batch: Batch, samples: Sequence[Sample]) -> list[Proposals]:
        return [
            Proposals(
                boxes.cpu().numpy() * np.array(sample.size * 2, np.float32), scores.cpu().numpy()
            )
            for (boxes, scores), sample in zip(network.detect(batch), samples, strict=True)
        ]

    network.eval()
    return infer(propose, maps, run, "proposing", images=images)


def _proposals(run: Run[Config], network: ProposalNetwork, maps: list[Sample]) -> list[Proposals]:
    """Returns the network's proposals. Runs that differ only in the detector share them."""
    config = run.config
    recipe: list[object] = [config.pseudo.cue, config.proposals, config.train_proposals]
    recipe += [
        config.images,
        config.images.view_budget,
        config.run.seed,
        config.run.max_steps,
        run.runtime.precision,
    ]
    key = digest([*recipe, annotation_digest(maps), *image_digests(maps)])
    path = cache_folder() / f"proposals-v{VERSION}" / f"{key}.pt"
    cached = {}
    with suppress(UserError):  # it is absent, or cut short
        cached = load(path) if is_main_process() else {}
    if broadcast(bool(cached)):
        log(f"proposals: cached in {path}")
        if not is_main_process():
            return []
        parts = (cached[name].split(cached["counts"]) for name in Proposals._fields)
        return [Proposals(b.numpy(), s.numpy()) for b, s in zip(*parts, strict=True)]
    found = _train_and_propose(run, network, maps)
    if is_main_process():
        joined = (torch.from_numpy(np.concatenate(part)) for part in zip(*found, strict=True))
        counts = [len(proposals.scores) for proposals in found]
        with suppress(UserError):  # a read-only cache need not stop the run
            save(path, dict(zip(Proposals._fields, joined, strict=True)) | {"counts": counts})
    return found


def _general_proposals(
    run: Run[Config], detector: DeformableDETR, samples: list[Sample]
) -> list[Proposals]:
    """Returns the general head's boxes, scored as unknown objects beside the true boxes."""
    if not isinstance(detector, GeneralDETR):
        raise UserError("--cue general needs a detector with a --general-head; choose another cue")
    fit_statistics(run, detector, samples)

    def propose(batch: Batch, group: Sequence[Sample]) -> list[Proposals]:
        boxes, scores = (x.cpu().numpy() for x in detector.propose_unknowns(batch))
        return [Proposals(boxes[n] * (s.size * 2), scores[n]) for n, s in enumerate(group)]

    return infer(propose, samples, run, "proposing")


def _read(path: Path, samples: list[Sample], known: Sequence[str]) -> dict[str, Proposals]:
    """Reads proposals in one process, since parsing a full benchmark's file takes gigabytes."""
    return broadcast(read_proposals(path, samples, known) if is_main_process() else {})


def given_file(config: Config, task: int) -> Path | None:
    given = None if config.pseudo.cue == "none" else config.pseudo.pseudo_labels
    return Path(given.replace("{task}", str(task))) if given else None


def given_proposals(
    new: list[Sample], replayed: list[Sample], config: Config, classes: ClassSplit, task: int
) -> dict[str, Proposals] | None:
    """Returns the proposals of the user's file or `--cue none`, or None if they must be made."""
    if config.pseudo.cue == "none":
        return {}
    if (path := given_file(config, task)) is None:
        return None
    proposals = _read(path, new + replayed, classes.names[: classes.known(task)])
    absent = sum(sample.id not in proposals for sample in new)
    if absent == len(new):
        raise UserError(
            f"{path} has no box in any of task {task}'s training images, such as {new[0].id}; pass "
            "that task's file, or write {task} in the path"
        )
    if absent:
        log(f"{path} has no boxes for {absent:,} of {len(new):,} images")
    return proposals


def make_proposals(
    run: Run[Config], detector: DeformableDETR, samples: list[Sample], task: int
) -> dict[str, Proposals]:
    """Returns each image's proposals, by id. `samples` hold only boxes that the task may see."""
    config, classes = run.config, detector.classes
    known = classes.names[: classes.known(task)]

    def propose() -> tuple[list[Sample], list[Proposals]]:
        if config.pseudo.cue == "features":
            raise UserError("--cue features only opens runs of version 0.1.0; pass --cue none")
        if config.pseudo.cue == "general":
            return samples, _general_proposals(run, detector, samples)
        network = _new_network(config)  # wrong weights should show before hours of maps
        run.runtime.place(network)
        preflight(run, network, samples, config.train_proposals)
        maps = cue_images(samples, config, run.runtime)
        return maps, _proposals(run, network, maps)

    def write(path: Path, proposed: tuple[list[Sample], list[Proposals]]) -> None:
        maps, found = proposed
        proposals = dict(zip((sample.id for sample in samples), found, strict=True))
        drawn = add_pseudo_labels(maps[:8], proposals, classes, config)
        draw_pseudo_labels(run.folder / "figures" / "pseudo_labels.png", drawn, classes)
        info = {"cue": config.pseudo.cue, "geometry": geometry_source(config), "classes": known}
        write_proposals(path, proposals, config.pseudo.pseudo_score, info)

    return _read(once(run.folder / FILE_NAME, propose, write), samples, known)


def add_pseudo_labels(
    samples: list[Sample], proposals: dict[str, Proposals], classes: ClassSplit, config: Config
) -> list[Sample]:
    return [
        with_pseudo_labels(
            sample, proposals.get(sample.id, NO_PROPOSALS), classes.unknown, config.pseudo
        )
        for sample in samples
    ]
