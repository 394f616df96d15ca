"""Finding a damaged image or too small a batch before the first step, not hours into training."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from util.distributed import all_gather, get_shard, world_size
from util.errors import UserError
from util.files import cache_folder, digest, file_stamp, write_text
from util.images import check_image
from util.process import cores_per_process, progress
from util.structures import MAX_BOXES, Sample

AT_ONCE = 200
MOST_DECODED = 6 * 10**9  # pixels for each core: under half a minute


def require_batches(sizes: Mapping[str, int]) -> None:
    """By the flag that sets each."""
    for flag, size in sizes.items():
        if size < world_size():
            raise UserError(
                f"--{flag} is {size}, too few images for {world_size()} processes; raise it, or "
                "start fewer"
            )


def _faults(thorough: bool, samples: Sequence[Sample]) -> list[str]:
    faults = []
    for sample in samples:
        try:
            check_image(sample.path, sample.size, thorough)
        except UserError as error:
            faults.append(str(error))
    return faults


def check_images(samples: list[Sample]) -> None:
    """Opens each image, once for as long as none of them changes."""
    if crowded := [sample for sample in samples if len(sample.labels) > MAX_BOXES]:
        raise UserError(f"{crowded[0].path} has more than {MAX_BOXES:,} boxes; cut it into tiles")
    try:
        key = digest([f"{file_stamp(sample.path)}:{sample.size}" for sample in samples])
    except (FileNotFoundError, NotADirectoryError):
        missing = [sample.path for sample in samples if not sample.path.exists()]
        raise UserError(
            f"{missing[0]} does not exist ({len(missing):,} images are missing); restore them, or "
            "pass --subset to go on without them"
        ) from None
    passed = cache_folder() / "checked-v1" / key
    if all(all_gather(passed.exists())):
        return
    mine = get_shard(samples)
    with ThreadPoolExecutor(cores_per_process()) as pool:
        parts = [mine[start : start + AT_ONCE] for start in range(0, len(mine), AT_ONCE)]
        pixels = sum(sample.size[0] * sample.size[1] for sample in mine)
        check = partial(_faults, pixels <= MOST_DECODED * cores_per_process())
        faults = progress(pool.map(check, parts), "checking images", total=len(parts), delay=2)
        own = [fault for part in faults for fault in part]
    if everyone := [fault for share in all_gather(own) for fault in share]:
        more = f" ({len(everyone) - 1:,} more have faults)" if len(everyone) > 1 else ""
        raise UserError(everyone[0] + more)
    write_text(passed, "")
