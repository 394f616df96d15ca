"""Finds a damaged image or too small a batch before the first step, not hours into training."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from util.distributed import all_gather, get_shard, join_shards, world_size
from util.errors import UserError
from util.files import cache_folder, digest, write_text
from util.fingerprint import content_digests
from util.images import check_image
from util.process import cores_per_process, progress
from util.structures import MAX_BOXES, Sample

IMAGES_AT_ONCE = 200  # in one thread's turn
MAX_DECODED_PIXELS = 6 * 10**9  # for each core: under half a minute


def require_batches(sizes: Mapping[str, int]) -> None:
    """Raises if a batch has fewer images than there are processes. The keys are the flags."""
    for flag, size in sizes.items():
        if size < world_size():
            raise UserError(
                f"--{flag} is {size}, too few images for {world_size()} processes; raise it, or "
                "start fewer"
            )


def image_digests(samples: Sequence[Sample]) -> list[str]:
    """Returns the digest of each image file. The processes share the reading."""
    return join_shards(content_digests([sample.path for sample in get_shard(samples)]))


def check_images(samples: Sequence[Sample], digests: Sequence[str] = ()) -> None:
    """Raises if an image is missing, damaged or of another size than its annotation says.

    A list that has passed is not opened again. `digests` spares a call of `image_digests`.
    """
    if crowded := [sample for sample in samples if len(sample.labels) > MAX_BOXES]:
        raise UserError(f"{crowded[0].path} has more than {MAX_BOXES:,} boxes; cut it into tiles")
    key = digest([*(digests or image_digests(samples)), *(sample.size for sample in samples)])
    passed = cache_folder() / "checked-v2" / key
    if all(all_gather(passed.exists())):
        return
    by_process = all_gather(_faults_in_threads(get_shard(samples)))
    if faults := [fault for local in by_process for fault in local]:
        more = f" ({len(faults) - 1:,} more have faults)" if len(faults) > 1 else ""
        raise UserError(faults[0] + more)
    with suppress(UserError):  # a read-only cache only costs the next start this time
        write_text(passed, "")


def _faults_in_threads(samples: Sequence[Sample]) -> list[str]:
    pixels = sum(sample.size[0] * sample.size[1] for sample in samples)
    check = partial(_faults, decode=pixels <= MAX_DECODED_PIXELS * cores_per_process())
    starts = range(0, len(samples), IMAGES_AT_ONCE)
    turns = [samples[start : start + IMAGES_AT_ONCE] for start in starts]
    with ThreadPoolExecutor(cores_per_process()) as pool:
        by_turn = progress(pool.map(check, turns), "checking images", total=len(turns), delay=2)
        return [fault for faults in by_turn for fault in faults]


def _faults(samples: Sequence[Sample], decode: bool) -> list[str]:
    faults = []
    for sample in samples:
        try:
            check_image(sample.path, sample.size, decode)
        except UserError as error:
            faults.append(str(error))
    return faults
