"""Turning a checkpoint of either program into a model that is ready to predict."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from datasets.staged import host_of
from engine.build import require_offered, restore_model, restore_ood_model
from engine.checkpoint import Checkpoint
from engine.config.common import DetectorOptions
from engine.config.ood import OodConfig
from engine.runtime import Runtime
from models.deformable_detr import DeformableDETR
from models.oca import OCA
from models.two_stage import TwoStage
from util.config import override_sections
from util.errors import UserError
from util.structures import UNKNOWN, ClassSplit, name_key


class Restored(NamedTuple):
    """Holds a model with its weights, its classes, and the scoring that it will use."""

    model: DeformableDETR | TwoStage
    classes: ClassSplit
    scoring: Any  # one of the model's `scorings`, or None if it has none


class SkipRandomInit(TorchFunctionMode):
    """Leaves unfilled the weights that a new model would draw, since loading replaces them all."""

    SKIPPED = frozenset(
        [nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_]
        + [Tensor.uniform_, Tensor.normal_, Tensor.erfinv_]
    )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in self.SKIPPED:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **kwargs or {})


def restore(stored: Checkpoint[Any], options: DetectorOptions, runtime: Runtime) -> Restored:
    """Builds the checkpoint's model, and raises if an option does not apply to it."""
    if options.names is not None and host_of(stored.config.data.benchmark) != "oca":
        raise UserError(f"{stored.path} is not an open-vocabulary detector; drop --names")
    model: DeformableDETR | TwoStage
    with SkipRandomInit():
        if stored.program == "ood":
            model = restore_ood_model(stored, runtime.device)
        else:
            settings = {"scoring": "paper", "threshold": options.threshold}  # every method has it
            model = restore_model(
                stored, override_sections(stored.config, settings), runtime.device
            )
    if options.scoring and not model.scorings:
        raise UserError(f"{stored.path} calls nothing unknown; drop --scoring")
    is_threshold_refused = stored.program == "ood" and options.threshold is not None
    require_offered(options.scoring, model.scorings, is_threshold_refused)
    classes = stored.classes
    if options.names is not None and isinstance(model, OCA):
        classes = _use_vocabulary(model, options.names, stored, runtime)
    return Restored(model, classes, options.scoring or next(iter(model.scorings), None))


def _use_vocabulary(
    model: OCA, given: str | Sequence[str], stored: Checkpoint[OodConfig], runtime: Runtime
) -> ClassSplit:
    """Gives the model other classes. Only the names that it was not trained on need the encoder."""
    typed = given.split(",") if isinstance(given, str) else given
    names = tuple({name_key(name): name.strip() for name in typed if name.strip()}.values())
    if not names or UNKNOWN in map(name_key, names):
        raise UserError(f'--names must list class names other than {UNKNOWN}, such as "cat, mug"')
    labels = torch.tensor([stored.classes.label_or_unknown(name) for name in names])
    is_new = labels == stored.classes.unknown
    vectors = model.vectors.cpu()[labels.masked_fill(is_new, 0)]
    if is_new.any():
        from engine.ood.encoders import text_vectors  # slow to import

        new_names = [name for name, new in zip(names, is_new, strict=True) if new]
        encoded = text_vectors(stored.provenance["encoder"], new_names, runtime)
        vectors[is_new] = torch.from_numpy(encoded).float()
    model.use_vocabulary(vectors)
    return ClassSplit.flat(names)
