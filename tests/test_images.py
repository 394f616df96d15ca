"""Decoding images and videos as people have them."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from datasets.transforms import Augmentation, for_training
from util.bit_depth import to_8_bits
from util.errors import UserError
from util.images import (
    check_image,
    from_array,
    read_image,
    read_image_frames,
    to_upright_rgb,
    upright_size,
)
from util.structures import Sample
from util.video import is_video, read_frames


@pytest.fixture(scope="module")
def grey():
    """A ramp from 0 to 255 with a dark and a bright object on it."""
    pixels = np.tile(np.linspace(0, 255, 128).round().astype(np.uint8), (96, 1))
    pixels[:, :4], pixels[:, -4:], pixels[10:30, 80:110], pixels[50:80, 10:40] = 0, 255, 20, 230
    return pixels


def difference(image, expected):
    return np.abs(np.asarray(image, int) - np.asarray(Image.fromarray(expected).convert("RGB")))


def encode(path, arrays, codec, pixels="yuv420p", container=None, given="gray", **settings):
    with av.open(str(path), "w", container) as video:
        stream = video.add_stream(codec, 25)
        height, width = arrays[0].shape[:2]
        for name, value in dict(settings, height=height, width=width, pix_fmt=pixels).items():
            setattr(stream.codec_context, name, value)
        for array in arrays:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(array, given)))
        video.mux(stream.encode(None))
    return path


DEPTHS = {
    "12_bit.png": (np.uint16, 0, 4095),
    "10_bit.pgm": (np.uint16, 0, 1023),
    "thermal.tif": (np.uint16, 7700, 7955),
    "big_endian.tif": (">u2", 29000, 31000),
    "signed.tif": (np.int32, -1000, 3000),
    "counts.tif": (np.int32, 2**30, 2**30 + 510),
    "fractions.tif": (np.float32, 0, 1),
    "celsius.tif": (np.float32, -4.5, 36.6),
    "radiance.tif": (np.float32, 1e-9, 3e-9),
}


@pytest.mark.parametrize("name", DEPTHS)
def test_the_range_in_use_becomes_8_bits(grey, tmp_path, name):
    dtype, low, high = DEPTHS[name]
    Image.fromarray((low + grey / 255 * (high - low)).astype(dtype)).save(tmp_path / name)
    assert difference(read_image(tmp_path / name), grey).max() <= 1
    (frame,) = read_image_frames(tmp_path / name)
    assert difference(frame.image, grey).max() <= 1
    example = for_training(Sample("a", tmp_path / name, (128, 96)), Augmentation((128, 96)))
    assert np.array_equal(example.pixels, frame.image)  # training sees what prediction sees


@pytest.mark.parametrize("bad", [65535, 0, np.nan, np.inf, -9999])
def test_hot_pixels_and_missing_data_do_not_change_the_rest(grey, bad):
    pixels = 7700 + grey.astype(np.float32)
    spoilt = np.random.default_rng(0).random(grey.shape) < 0.005
    spoilt[:, 60] = spoilt[85:] = True  # a dead column, and a margin without data
    pixels[spoilt] = bad
    assert difference(from_array(pixels), grey)[~spoilt].max() <= 1


def test_a_small_object_survives_and_flat_images_are_harmless():
    sky = np.random.default_rng(0).integers(7700, 7704, (512, 640)).astype(np.uint16)
    sky[100:105, 100:105] = 7900
    mapped = to_8_bits(sky)
    assert mapped[102, 102] == 255 and mapped.mean() < 160
    for value in (np.nan, 0, 7700):
        assert np.ptp(to_8_bits(np.full((1, 5), value, np.float32))) == 0


def test_an_8_bit_image_in_a_deeper_type_keeps_its_levels(grey):
    dim = grey // 5 + 20
    for stored in (dim.astype(np.uint16) * 257, dim / 255, (dim / 255).astype(np.float32)):
        assert np.array_equal(to_8_bits(stored), dim)
    exposed = grey.clip(30, 200)
    assert np.array_equal(to_8_bits(exposed.astype(np.uint16) * 16), exposed)


@pytest.mark.parametrize(
    ("codec", "pixels"),
    [("png", "rgb48be"), ("png", "rgba64be"), ("tiff", "rgb48le"), ("ppm", "rgb48be")],
)
def test_a_12_bit_colour_image_keeps_its_colours(grey, tmp_path, codec, pixels):
    colour = np.stack([grey, grey[::-1], 255 - grey], -1)
    deep = colour.astype(np.uint16) * 16
    path = encode(tmp_path / f"a.{codec}", [deep], codec, pixels, given="rgb48le")
    assert difference(read_image(path, (128, 96)), colour).max() == 0
    with Image.open(path) as image:  # as oddspot.load may be given it, and more than once
        assert all(difference(to_upright_rgb(image), colour).max() == 0 for _ in range(2))


def test_a_12_bit_grey_image_may_have_alpha(grey, tmp_path):
    path = encode(tmp_path / "a.png", [grey * np.uint16(16)], "png", "ya16be", given="gray16le")
    assert difference(read_image(path), grey).max() <= 1


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_in_one_colour_shows_on_its_transparent_background(grey, tmp_path, ink):
    alpha = grey if ink else 255 - grey
    Image.fromarray(np.dstack([np.full_like(grey, ink)] * 3 + [alpha])).save(tmp_path / "a.png")
    assert difference(read_image(tmp_path / "a.png"), grey).max() == 0


def test_a_turned_tiff_is_turned_once(grey, tmp_path):
    Image.fromarray(np.rot90(grey)).save(tmp_path / "a.tif", tiffinfo={274: 6})
    assert upright_size(tmp_path / "a.tif") == (128, 96)
    check_image(tmp_path / "a.tif", (128, 96), thorough=True)
    assert difference(read_image(tmp_path / "a.tif", (128, 96)), grey).max() == 0


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif", "mpo"])
def test_every_frame_and_page_is_read(grey, tmp_path, suffix):
    arrays = [np.roll(grey, 10 * shift, 0) for shift in range(5)]
    first, *rest = map(Image.fromarray, arrays)
    path = tmp_path / f"a.{suffix}"
    first.save(path, save_all=True, append_images=rest, duration=40, lossless=True)
    frames = list(read_image_frames(path, every=2))
    if suffix == "mpo":  # a photograph, with a phone's depth map
        assert [frame.number for frame in frames] == [None]
        return
    assert [frame.number for frame in frames] == [0, 2, 4]
    assert frames[2].seconds == (None if suffix == "tif" else pytest.approx(0.16))
    assert all(difference(frame.image, arrays[frame.number]).max() == 0 for frame in frames)


VIDEOS = {
    "a.MTS": ("h264", "mpegts"),
    "a.wmv": ("wmv2", None),
    "a.flv": ("flv", None),
    "a.mpg": ("mpeg2video", None),
    "a.h264": ("h264", None),
    "a.m1v": ("mpeg1video", None),
    "a.mkv": ("h264", None),
    "a.avi": ("mpeg4", None),
    "a.webm": ("vp8", None),
    "a.y4m": ("wrapped_avframe", None),
    "no_suffix": ("h264", "mp4"),
}


@pytest.mark.parametrize("name", VIDEOS)
def test_any_whole_video_is_read_to_its_end(grey, tmp_path, name):
    codec, container = VIDEOS[name]
    path = encode(tmp_path / name, [grey] * 6, codec, container=container)
    frames = list(read_frames(path))
    assert is_video(path) and len(frames) == 6
    assert difference(frames[-1].image, grey).mean() < 4


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.flv", "a.webm"])
def test_a_cut_video_gives_its_frames_and_is_named(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 255, (30, 64, 64), np.uint8)
    path = encode(tmp_path / name, noise, VIDEOS[name][0])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frames = []
    with pytest.raises(UserError, match=f"{name} is (cut short|damaged)"):
        frames.extend(read_frames(path))
    assert 0 < len(frames) < 30


def test_a_videos_metadata_need_not_be_utf8(grey, tmp_path):
    path = encode(tmp_path / "a.avi", [grey], "mpeg4")
    assert b"Lavf" in (content := path.read_bytes())  # the name of the program that wrote it
    path.write_bytes(content.replace(b"Lavf", "café".encode("latin-1")))
    assert len(list(read_frames(path))) == 1


def test_wide_pixels_are_shown_as_a_player_shows_them(grey, tmp_path):
    squeezed = np.ascontiguousarray(grey[:, ::2])
    path = encode(tmp_path / "a.mp4", [squeezed], "h264", sample_aspect_ratio=Fraction(2))
    (frame,) = read_frames(path)
    assert difference(frame.image, grey).mean() < 4


def test_a_thermal_video_is_mapped_like_a_thermal_image(grey, tmp_path):
    thermal = 7700 + grey.astype(np.uint16)
    path = encode(tmp_path / "a.mkv", [thermal] * 2, "ffv1", "gray16le", given="gray16le")
    assert [difference(frame.image, grey).max() for frame in read_frames(path)] == [0, 0]


def test_a_phones_video_is_read_upright(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as video:
        stream = video.add_stream("h264", 25, width=64, height=32)
        stream.set_display_rotation(-90)
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[:, :16] = 255
        video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)) + stream.encode(None))
    (frame,) = read_frames(tmp_path / "a.mp4")
    assert difference(frame.image, np.rot90(pixels, -1)).mean() < 5


@pytest.mark.parametrize("seconds", [0.1, 3])
def test_sound_is_no_video_and_may_outlast_one(grey, tmp_path, seconds):
    for name in ("a.m4a", "a.mkv"):
        with av.open(tmp_path / name, "w") as file:
            sound = file.add_stream("aac", 8000, layout="mono")
            if name == "a.mkv":
                stream = file.add_stream("h264", 25, width=128, height=96)
                for _ in range(10):
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(grey, "gray")))
                file.mux(stream.encode(None))
            silence = np.zeros((1, int(8000 * seconds)), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            file.mux(sound.encode(frame) + sound.encode(None))
    assert not is_video(tmp_path / "a.m4a")
    assert len(list(read_frames(tmp_path / "a.mkv"))) == 10


def test_a_playlist_opens_no_other_file(grey, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "other.mp4", [grey], "h264")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert av.open("list.mp4").streams.video  # as FFmpeg does by default
    with pytest.raises(UserError, match="not a readable video"):
        next(read_frames(tmp_path / "list.mp4"))
