"""Images to surface normals or depth, as the 8-bit pictures that the proposal network reads.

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


def normals_of(nearness: Array) -> Array:
    """Unit normals from inverse depth; exact on planes. The focal length is the longer side."""
    height, width = nearness.shape
    valid = np.isfinite(nearness) & (nearness > 0)
    d = np.pad(np.where(valid, nearness, np.nan), 1, mode="edge")
    du, dv = (d[1:-1, 2:] - d[1:-1, :-2]) / 2, (d[2:, 1:-1] - d[:-2, 1:-1]) / 2
    u, v = np.arange(width) - (width - 1) / 2, np.arange(height)[:, None] - (height - 1) / 2
    focal = max(width, height)
    normals = -np.dstack([focal * du, focal * dv, d[1:-1, 1:-1] - u * du - v * dv])
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    return np.where(np.isfinite(normals).all(-1, keepdims=True), normals, [0, 0, -1])


def stretch(values: Array) -> Array:
    """To [0, 1], with 0 for what is not finite."""
    finite = np.isfinite(values)
    low, high = values[finite].min(initial=np.inf), values[finite].max(initial=-np.inf)
    return (
        np.where(finite, (values - low) / (high - low), 0) if high > low else np.zeros(finite.shape)
    )


def _viridis(nearness: Array) -> Array:
    from matplotlib import colormaps  # slow to import

    return np.asarray(colormaps["viridis"](stretch(nearness), bytes=True)[..., :3])


def picture_of_nearness(nearness: Array, cue: str) -> Array:
    if cue == "depth":
        return _viridis(nearness)
    return np.asarray(np.rint(127.5 * (normals_of(nearness) + 1)), np.uint8)


def picture_of_depth(depth: Array, cue: str) -> Array:
    """From distances in any unit, where 0 means that there was no reading."""
    depth = np.where(depth > 0, depth.astype(np.float32), np.nan)
    return _viridis(-depth) if cue == "depth" else picture_of_nearness(1 / depth, cue)


def _depth_model(name: str, cue: str, device: torch.device) -> Estimator:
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
            return picture_of_depth(values, cue)
        return picture_of_nearness(0.1 + 0.9 * stretch(values), cue)  # its shift is unknown

    return estimate


def omnidata_estimator(model: Any, cue: str, device: torch.device) -> Estimator:
    def estimate(image: Image.Image) -> Array:
        width, height = (max(1, round(s * OMNIDATA_SIDE / max(image.size))) for s in image.size)
        resized = np.array(image.resize((width, height), Image.Resampling.BILINEAR))
        pixels = torch.from_numpy(resized).to(device).permute(2, 0, 1)[None] / 255
        pixels = pixels if cue == "normals" else 2 * pixels - 1
        output = model(F.pad(pixels, (0, -width % 32, 0, -height % 32)))
        output = output.view(1, -1, *output.shape[-2:])[..., :height, :width].clamp(0, 1)
        output = F.interpolate(output, image.size[::-1], mode="bicubic").clamp(0, 1)
        values = output[0].permute(1, 2, 0).cpu().numpy()
        return (
            np.rint(255 * values).astype(np.uint8)
            if cue == "normals"
            else _viridis(-values[..., 0])
        )

    return estimate


def load_estimator(source: str, cue: str, device: torch.device) -> Estimator:
    """`source` is "omnidata", which runs its authors' code, or a `transformers` depth model."""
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
