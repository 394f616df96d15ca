"""Estimates surface normals or depth, as the 8-bit maps that the proposal network reads.

Normals are (n + 1) / 2 with x right, y down and z away from the camera, as Omnidata gives them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from PIL import Image

from models.backbone import RGB_STATISTICS, Statistics
from util.errors import UserError, first_line
from util.files import cache_folder
from util.structures import Array

Estimator = Callable[[Image.Image], Array]

STATISTICS: dict[str, Statistics] = {
    "normals": ((127.8040, 103.0951, 44.4043), (36.6767, 51.0049, 30.6709)),
    "depth": ((101.5219, 159.6869, 97.8256), (53.7791, 52.5693, 34.5755)),
    "rgb": RGB_STATISTICS,
}
OMNIDATA_MODELS = {"normals": "surface_normal_dpt_hybrid_384", "depth": "depth_dpt_hybrid_384"}
OMNIDATA_CODE = "alexsax/omnidata_models:d09ca644ca54ac4880773bbe5976f2aa39245d4a"
OMNIDATA_SIDE = 576
METRIC_MODELS = ("depth_pro", "glpn", "tipsv2_dpt", "zoedepth")  # give distances, not their inverse


def normals_of(inverse_depth: Array) -> Array:
    """Returns (H, W, 3) unit normals, exact on planes. The focal length is the longer side."""
    height, width = inverse_depth.shape
    valid = np.isfinite(inverse_depth) & (inverse_depth > 0)
    padded = np.pad(np.where(valid, inverse_depth, np.nan), 1, mode="edge")
    slope_x = (padded[1:-1, 2:] - padded[1:-1, :-2]) / 2
    slope_y = (padded[2:, 1:-1] - padded[:-2, 1:-1]) / 2
    x = np.arange(width) - (width - 1) / 2  # from the optical axis
    y = np.arange(height)[:, None] - (height - 1) / 2
    on_axis = padded[1:-1, 1:-1] - x * slope_x - y * slope_y  # the tangent plane's inverse depth
    focal = max(width, height)
    normals = -np.dstack([focal * slope_x, focal * slope_y, on_axis])
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    return np.where(np.isfinite(normals).all(-1, keepdims=True), normals, [0, 0, -1])


def stretch(values: Array) -> Array:
    """Returns the values scaled to span [0, 1], with 0 for those that are not finite."""
    finite = np.isfinite(values)
    low, high = values[finite].min(initial=np.inf), values[finite].max(initial=-np.inf)
    if high <= low:
        return np.zeros(finite.shape)
    return np.where(finite, (values - low) / (high - low), 0)


def _viridis(values: Array) -> Array:
    from matplotlib import colormaps  # slow to import

    return np.asarray(colormaps["viridis"](stretch(values), bytes=True)[..., :3])


def map_of_inverse_depth(inverse_depth: Array, cue: str) -> Array:
    """Returns the cue's (H, W, 3) 8-bit map, from inverse depth."""
    if cue == "depth":
        return _viridis(inverse_depth)
    return np.asarray(np.rint(127.5 * (normals_of(inverse_depth) + 1)), np.uint8)


def map_of_depth(depth: Array, cue: str) -> Array:
    """Returns the cue's 8-bit map, from distances in any unit, with 0 for no reading."""
    depth = np.where(depth > 0, depth.astype(np.float32), np.nan)
    return _viridis(-depth) if cue == "depth" else map_of_inverse_depth(1 / depth, cue)


def _depth_model(name: str, cue: str, device: torch.device) -> Estimator:
    """Returns an estimator that runs a depth model of `transformers`, relative or metric."""
    import transformers

    library: Any = transformers
    processor = library.AutoImageProcessor.from_pretrained(name)
    model = library.AutoModelForDepthEstimation.from_pretrained(name).to(device).eval()
    metric = getattr(model.config, "depth_estimation_type", "") == "metric"
    metric = metric or model.config.model_type in METRIC_MODELS

    def estimate(image: Image.Image) -> Array:
        outputs = model(**processor(images=image, return_tensors="pt").to(device))
        (result,) = processor.post_process_depth_estimation(outputs, [image.size[::-1]])
        values = result["predicted_depth"].reshape(image.size[::-1]).float().cpu().numpy()
        if metric:
            return map_of_depth(values, cue)
        return map_of_inverse_depth(0.1 + 0.9 * stretch(values), cue)  # its shift is unknown

    return estimate


def omnidata_estimator(model: Any, cue: str, device: torch.device) -> Estimator:
    """Returns an estimator that runs one of Omnidata's networks."""

    def estimate(image: Image.Image) -> Array:
        longer = max(image.size)
        width, height = (max(1, round(side * OMNIDATA_SIDE / longer)) for side in image.size)
        resized = np.array(image.resize((width, height), Image.Resampling.BILINEAR))
        pixels = torch.from_numpy(resized).to(device).permute(2, 0, 1)[None] / 255
        pixels = pixels if cue == "normals" else 2 * pixels - 1
        output = model(F.pad(pixels, (0, -width % 32, 0, -height % 32)))
        output = output.view(1, -1, *output.shape[-2:])[..., :height, :width].clamp(0, 1)
        output = F.interpolate(output, image.size[::-1], mode="bicubic").clamp(0, 1)
        values = output[0].permute(1, 2, 0).cpu().numpy()
        if cue == "depth":
            return _viridis(-values[..., 0])
        return np.asarray(np.rint(255 * values), np.uint8)

    return estimate


def load_estimator(source: str, cue: str, device: torch.device) -> Estimator:
    """Returns the estimator of a depth model, or of "omnidata", which runs its authors' code."""
    try:
        if source != "omnidata":
            return _depth_model(source, cue, device)
        hub: Any = torch.hub
        with FileLock(cache_folder() / "omnidata.lock"):  # torch.hub unpacks without a lock
            options = {"trust_repo": True, "skip_validation": True}
            model = hub.load(OMNIDATA_CODE, OMNIDATA_MODELS[cue], **options)
        return omnidata_estimator(model.to(device).eval(), cue, device)
    except Exception as error:  # the hubs, the network and the model's code each have their own
        raise UserError(
            f"cannot load the geometry model {source} ({first_line(error)}); pass --geometry with "
            "another depth model or a folder of maps, or use --cue rgb"
        ) from error
