"""Finding a missing or damaged image before the first step, not hours into training."""

from concurrent.futures import ThreadPoolExecutor

from util.distributed import gather, my_shard
from util.errors import UserError
from util.files import cache_folder, digest, file_stamp, write_text
from util.images import check_image
from util.process import cores_per_process, progress
from util.structures import Sample


def _fault(sample: Sample) -> str | None:
    try:
        check_image(sample.path, sample.size)
    except UserError as error:
        return str(error)
    return None


def check_images(samples: list[Sample]) -> None:
    """Decodes each image, once for as long as none of them changes."""
    if missing := [sample.path for sample in samples if not sample.path.exists()]:
        raise UserError(
            f"{missing[0]} does not exist ({len(missing):,} images are missing); restore them, or "
            "pass --subset to go on without them"
        )
    stamps = (f"{file_stamp(sample.path)}:{sample.size}" for sample in samples)
    passed = cache_folder() / "checked-v1" / digest(stamps)
    if all(gather(passed.exists())):
        return
    mine = my_shard(samples)
    with ThreadPoolExecutor(cores_per_process()) as pool:
        faults = progress(pool.map(_fault, mine), "checking images", total=len(mine), delay=2)
        own = [fault for fault in faults if fault]
    if everyone := [fault for share in gather(own) for fault in share]:
        more = f" ({len(everyone) - 1:,} more have faults)" if len(everyone) > 1 else ""
        raise UserError(everyone[0] + more)
    write_text(passed, "")
