"""Reading and writing video a frame at a time, through PyAV."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
from av.container import InputContainer
from PIL import Image

from util.errors import UserError, first_line
from util.files import atomic_write
from util.image_files import may_hold_pixels, media_type
from util.images import MAX_PIXELS, Frame, from_array

CLOCK = Fraction(1, 90000)
DEFAULT_RATE = 25  # frames a second, for a stream without times
NO_PROTOCOLS = {"protocol_whitelist": ""}
PROBED_PACKETS = 300  # a recording may begin between two key frames


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    """Opens a video. Whatever goes wrong while it is decoded names the file."""
    try:
        # Without its name, so that content alone decides the format; and with no other protocol,
        # so that a playlist cannot make it fetch anything.
        with (
            io.FileIO(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))) as file,
            av.open(file, "r", container_options=NO_PROTOCOLS) as video,
        ):
            yield video
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(
            f"{path} is not a readable video ({cause}); replace or remove it"
        ) from error


def _video_stream(video: InputContainer) -> av.VideoStream | None:
    """Returns the first stream of moving images, which cover art is not."""
    cover_art = av.stream.Disposition.attached_pic
    return next((s for s in video.streams.video if not s.disposition & cover_art), None)


def _is_bare_stream(video: InputContainer) -> bool:
    return bool(video.format.flags & av.format.Flags.no_timestamps.value)


def is_video(path: Path) -> bool:
    """Tells whether PyAV decodes a frame of the file, or it is a damaged file of a video's suffix.

    The second kind counts so that the reader names it. Text and sound are not videos.
    """
    kind = media_type(path)
    if not kind.startswith("video/") and not may_hold_pixels(path):
        return False
    with suppress(UserError), _opened(path) as video:
        if (stream := _video_stream(video)) is None:
            return False
        # FFmpeg takes any archive or document that holds JPEGs for a bare stream of them.
        if _is_bare_stream(video) and not has_video_suffix(path):
            return False
        for packet in islice(video.demux(stream), PROBED_PACKETS):
            with suppress(av.InvalidDataError):
                if packet.decode():
                    return True
    return not kind.startswith("audio/") and has_video_suffix(path)


def has_video_suffix(path: Path) -> bool:
    """Tells whether PyAV would write video to a file with this suffix."""
    buffer = io.BytesIO()
    buffer.name = f"video{path.suffix}"
    with suppress(ValueError, av.FFmpegError):
        return av.open(buffer, "w").default_video_codec != "none"
    return False


def frame_count(path: Path) -> int | None:
    """Returns the number of frames that the header gives, if it gives one."""
    with _opened(path) as video:
        stream = _video_stream(video)
        return (stream.frames or None) if stream else None


def read_frames(path: Path, every: int = 1) -> Iterator[Frame]:
    """Yields every Nth frame as a player shows it.

    A damaged or cut video yields all that can be decoded, and then raises.
    """
    with _opened(path) as video:
        stream = _video_stream(video)
        if stream is None or stream.codec_context is None:
            raise ValueError("it holds no video that PyAV decodes")
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise UserError(f"{path} has more than {MAX_PIXELS:,} pixels; scale it down")
        for number, frame in enumerate(_decode(video, stream, path)):
            if number % every == 0:
                seconds = number / DEFAULT_RATE if frame.time is None else frame.time
                yield Frame(_as_displayed(frame, stream), number, seconds)


def _decode(video: InputContainer, stream: av.VideoStream, path: Path) -> Iterator[av.VideoFrame]:
    frames, damaged_packets, end = 0, 0, 0.0
    for packet in video.demux():  # of every stream: the sound may last longer
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            try:
                decoded = stream.decode(packet)
            except av.InvalidDataError:  # a player goes on, too
                damaged_packets += 1
                continue
            damaged_packets += packet.is_corrupt
            frames += len(decoded)
            yield from decoded
    if not frames:
        raise ValueError("no frame can be decoded")
    stated = _stated_seconds(video, stream)
    if stated - end > max(2 * end / frames, min(0.02 * stated, 1)):  # headers are not exact
        raise UserError(
            f"{path} is cut short: it ends after {frames:,} frames, at {end:.1f} of "
            f"{stated:.1f} seconds; copy it again"
        )
    if damaged_packets:
        raise UserError(f"{path} is damaged, and only {frames:,} frames were read; copy it again")


def _stated_seconds(video: InputContainer, stream: av.VideoStream) -> float:
    """Returns the length that the header states, or 0."""
    if video.format.name == "avi":  # FFmpeg shortens the duration of a cut file, but not this
        return float(stream.frames * (stream.time_base or 0))
    if _is_bare_stream(video):  # its duration is a guess from the bit rate
        return 0
    return (video.duration or 0) / av.time_base


def _as_displayed(frame: av.VideoFrame, stream: av.VideoStream) -> Image.Image:
    """Returns the frame in 8-bit RGB, with square pixels and upright."""
    components = frame.format.components
    if components[0].bits <= 8:
        image: Image.Image = frame.to_image()
    else:
        deep_format = "gray16le" if len(components) == 1 else "rgb48le"
        image = from_array(frame.to_ndarray(format=deep_format))
    aspect = stream.sample_aspect_ratio or 1
    if aspect != 1 and 1 / 8 <= aspect <= 8:
        image = image.resize((max(1, round(image.width * aspect)), image.height))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


@contextmanager
def video_writer(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that takes each image and its time. The MP4 appears when it is whole."""
    with atomic_write(path, durable=False) as file, av.open(file, "w", "mp4") as video:
        stream = video.add_stream("h264", DEFAULT_RATE, {"preset": "veryfast"})
        codec = stream.codec_context
        stream.time_base = codec.time_base = CLOCK
        last_tick = -1

        def write(image: Image.Image, seconds: float) -> None:
            nonlocal last_tick
            if last_tick < 0:  # H.264 needs even sides
                codec.width, codec.height = (side + side % 2 for side in image.size)
            frame = av.VideoFrame.from_image(image)
            last_tick = max(round(seconds / CLOCK), last_tick + 1)
            frame.pts, frame.time_base = last_tick, CLOCK
            video.mux(stream.encode(frame))

        yield write
        video.mux(stream.encode(None))
