"""Reading and writing video a frame at a time, through PyAV."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image

from util.errors import UserError, first_line
from util.files import atomic_write
from util.image_files import may_hold_pixels
from util.images import MAX_PIXELS

CLOCK = Fraction(1, 90000)
USUAL_RATE = 25  # frames a second, for a stream without times


class Frame(NamedTuple):
    number: int
    seconds: float
    image: Image.Image  # upright RGB


@contextmanager
def _opened(path: Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    try:
        # As a file object and with no other protocol: a playlist cannot make it fetch anything.
        with (
            io.FileIO(os.open(path, os.O_RDONLY)) as file,  # nameless, so that content decides
            av.open(file, "r", options={"protocol_whitelist": ""}) as video,
        ):
            stream = video.streams.video[0]
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise UserError(f"{path} has more than {MAX_PIXELS:,} pixels; scale it down")
            yield video, stream
    except (av.FFmpegError, OSError, IndexError) as error:
        raise UserError(
            f"{path} is not a readable video ({first_line(error)}); replace or remove it"
        ) from error


def is_video(path: Path) -> bool:
    """Tells whether PyAV decodes a frame of the file. Text, and sound with cover art, are not."""
    if not may_hold_pixels(path):
        return False
    try:
        with _opened(path) as (video, stream):
            is_cover = stream.disposition & av.stream.Disposition.attached_pic
            return not is_cover and next(video.decode(stream), None) is not None
    except UserError:
        return False


def frame_count(path: Path) -> int | None:
    """As its header gives it."""
    with _opened(path) as (_, stream):
        return stream.frames or None


def read_frames(path: Path, every: int = 1) -> Iterator[Frame]:
    with _opened(path) as (video, stream):
        for number, frame in enumerate(video.decode(stream)):
            if number % every == 0:
                seconds = number / USUAL_RATE if frame.time is None else frame.time
                yield Frame(number, seconds, frame.to_image().rotate(frame.rotation, expand=True))


@contextmanager
def video_writer(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that takes each picture and its time. The MP4 appears when it is whole."""
    with atomic_write(path, durable=False) as file, av.open(file, "w", "mp4") as video:
        stream = video.add_stream("h264", USUAL_RATE, {"preset": "veryfast"})
        codec = stream.codec_context
        stream.time_base = codec.time_base = CLOCK
        last: int | None = None

        def write(picture: Image.Image, seconds: float) -> None:
            nonlocal last
            if last is None:  # H.264 needs even sides
                codec.width, codec.height = (side + side % 2 for side in picture.size)
            frame = av.VideoFrame.from_image(picture)
            last = max(round(seconds / CLOCK), 0 if last is None else last + 1)
            frame.pts, frame.time_base = last, CLOCK
            video.mux(stream.encode(frame))

        yield write
        video.mux(stream.encode(None))
