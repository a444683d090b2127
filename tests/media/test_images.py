import io
import math
import struct
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, ImageOps

import visualgen as vg
from tests.helpers import file_bytes
from visualgen.media.images import (
    MAX_IMAGE_BYTES,
    is_video,
    limit_pixels,
    load_image,
    open_image,
    portable_image,
    read_header,
)

COLOURS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (128, 128, 128)]], np.uint8)
PICTURE = Image.fromarray(COLOURS.repeat(32, 0).repeat(48, 1))
GREY = np.asarray(PICTURE.convert("L"))


def corners(data):
    return load_image(data, 96, 64).pixels[16::32, 24::48].astype(int)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGB", name) for name in ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")]
    + [("RGBA", "PNG"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_modes_and_formats_keep_their_colours(mode, format):
    data = file_bytes(PICTURE.quantize(4) if mode == "P" else PICTURE.convert(mode), format)
    assert abs(corners(data) - COLOURS).max() <= 3
    assert abs(corners(portable_image(data)) - COLOURS).max() <= 3


@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_grey(pixels):
    assert np.array_equal(load_image(file_bytes(pixels), 96, 64).pixels, np.stack([GREY] * 3, axis=2))


@pytest.mark.parametrize(
    ("tag", "turn"), [(3, Image.ROTATE_180), (6, Image.ROTATE_90), (8, Image.ROTATE_270), (2, Image.FLIP_LEFT_RIGHT)]
)
def test_a_cameras_orientation_is_applied(tag, turn):
    exif = Image.Exif()
    exif[0x0112] = tag
    assert abs(corners(file_bytes(PICTURE.transpose(turn), "JPEG", exif=exif)) - COLOURS).max() <= 3


def test_transparency_is_laid_on_white():
    image = load_image(file_bytes(Image.new("RGBA", (96, 64), (255, 0, 0, 128))), 96, 64)
    assert image.pixels[0, 0].tolist() == [255, 127, 127] and "white" in image.conversions[0]
    assert corners(file_bytes(Image.new("P", (96, 64)), transparency=0)).min() == 255


def test_a_colour_profile_is_applied_or_named_as_unusable():
    srgb = ImageCms.createProfile("sRGB")
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB"))
    stored = ImageCms.profileToProfile(Image.new("RGB", (96, 64), (200, 90, 60)), srgb, lab, outputMode="LAB")
    assert abs(corners(file_bytes(stored, "TIFF", icc_profile=lab.tobytes())) - (200, 90, 60)).max() <= 3
    assert "unusable" in load_image(file_bytes(PICTURE, icc_profile=b"junk"), 96, 64).conversions[0]


@given(st.integers(8, 300), st.integers(8, 300))
def test_resizing_is_upstreams_lanczos_cover_and_centre_crop(width, height):
    source = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    scale = max(96 / width, 64 / height)
    covering = np.asarray(source.resize((math.ceil(width * scale), math.ceil(height * scale)), Image.LANCZOS))
    top = (covering.shape[0] - 64) // 2
    left = (covering.shape[1] - 96) // 2
    assert np.array_equal(load_image(file_bytes(source), 96, 64).pixels, covering[top : top + 64, left : left + 96])


def claiming(side):
    """A tiny PNG whose header claims to be huge."""
    data = bytearray(file_bytes(PICTURE))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a recognized image"),
        (b"<html>", "not a recognized image"),
        (file_bytes(PICTURE)[:100], "could not be decoded"),
        (claiming(9000), "65,000,000 pixels"),
        (claiming(100_000), "65,000,000 pixels"),
        (file_bytes(PICTURE, "GIF", save_all=True, append_images=[PICTURE.rotate(180)]), "several frames"),
        (file_bytes(GREY.astype(np.float32), "TIFF"), "32-bit"),
        (file_bytes(Image.new("RGB", (1, 60_000))), "too thin"),
    ],
    ids=range(8),
)
def test_refusals(data, message):
    with pytest.raises(vg.RequestError, match=message):
        load_image(data, 96, 64)


def jpeg_claiming(width, height, *, progressive=False):
    """A tiny JPEG whose header claims a size."""
    data = bytearray(file_bytes(PICTURE, "JPEG", progressive=progressive))
    start = data.index(b"\xff\xc2" if progressive else b"\xff\xc0")
    data[start + 5 : start + 9] = struct.pack(">HH", height, width)
    return bytes(data)


@pytest.mark.parametrize(
    ("size", "decoded"),
    [
        ((9248, 6936), (9248, 6936)),
        ((9280, 6944), (9280, 6944)),
        ((12000, 9000), (6000, 4500)),
        ((16384, 12288), (8192, 6144)),
    ],
)
def test_a_phones_photo_is_admitted(size, decoded):
    image = read_header(jpeg_claiming(*size))
    limit_pixels(image)
    assert image.size == decoded


@pytest.mark.parametrize("data", [jpeg_claiming(15000, 15000), jpeg_claiming(12000, 9000, progressive=True)], ids="ab")
def test_a_jpeg_past_the_limit_is_refused_by_its_header(data):
    with pytest.raises(vg.RequestError, match="210,000,000 for a JPEG that is not progressive"):
        open_image(data)


def test_a_halved_jpeg_shows_the_same_upright_picture_and_says_so(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = file_bytes(Image.linear_gradient("L").resize((641, 481)), "JPEG", exif=exif)
    whole = load_image(photo, 96, 64)
    monkeypatch.setattr("visualgen.media.images.MAX_IMAGE_PIXELS", 100_000)
    halved = load_image(photo, 96, 64)
    assert halved.conversions == ("decoded at half of its 641x481 pixels", *whole.conversions)
    assert np.abs(halved.pixels.astype(int) - whole.pixels).max() <= 2


def test_the_client_sends_a_jpeg_where_a_png_would_be_too_large(monkeypatch):
    assert portable_image(PICTURE).startswith(b"\x89PNG")
    monkeypatch.setattr("visualgen.media.images.MAX_IMAGE_BYTES", 10)
    sent = Image.open(io.BytesIO(portable_image(PICTURE)))
    assert (sent.format, sent.size) == ("JPEG", PICTURE.size)


@pytest.mark.parametrize("action", ["always", "error"])
@pytest.mark.parametrize("side", [9000, 10_000, 100_000], ids=["ours", "Pillow's warning", "Pillow's error"])
def test_our_limit_speaks_for_pillows_whatever_is_done_with_warnings(action, side):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        with pytest.raises(vg.RequestError, match="65,000,000 pixels"):
            open_image(claiming(side))
        for format in ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF"):
            assert open_image(file_bytes(PICTURE, format)).size == PICTURE.size
    assert caught == []


def test_threads_that_load_images_leave_the_warning_filters_alone(monkeypatch):
    threads = 4
    all_loading = threading.Barrier(threads + 1, timeout=60)
    may_finish = threading.Event()
    load = ImageFile.ImageFile.load

    def load_together(image):
        if not may_finish.is_set():
            all_loading.wait()
            may_finish.wait(60)
        return load(image)

    data = file_bytes(PICTURE)
    monkeypatch.setattr(ImageFile.ImageFile, "load", load_together)
    before = list(warnings.filters)
    with ThreadPoolExecutor(threads) as pool:
        loads = [pool.submit(open_image, data) for _ in range(threads)]
        all_loading.wait()
        during = list(warnings.filters)
        may_finish.set()
    assert during == before
    assert warnings.filters == before
    assert all(np.array_equal(each.result(), PICTURE) for each in loads)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_photo_with_damaged_tags_is_still_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 3
    exif[0x0131] = "a camera's software"
    damaged = exif.tobytes()[:-10]
    assert abs(corners(file_bytes(PICTURE.rotate(180), "JPEG", exif=damaged)) - COLOURS).max() <= 3


def test_a_file_past_the_limit_on_bytes_is_not_opened():
    with pytest.raises(vg.RequestError, match="limit of 50 MiB"):
        open_image(bytes(MAX_IMAGE_BYTES + 1))


def test_the_crop_is_given_in_the_originals_pixels():
    assert load_image(file_bytes(Image.new("RGB", (400, 128))), 96, 64).crop == (104, 0, 296, 128)


def test_an_array_becomes_a_png_only_if_it_is_uint8_colour():
    assert np.array_equal(Image.open(io.BytesIO(portable_image(np.asarray(PICTURE)))), PICTURE)
    with pytest.raises(vg.RequestError, match=r"must be uint8 .*got float64"):
        portable_image(np.zeros((8, 8, 3)))


def test_an_avif_photo_is_not_taken_for_a_video():
    assert not is_video(file_bytes(PICTURE, "AVIF"))
    assert is_video(b"\0\0\0 ftypisom") and is_video(b"RIFF\0\0\0\0AVI ")


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "TIFF", "BMP"]),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4),
)
def test_damaged_files_load_or_are_refused(format, damage):
    data = bytearray(file_bytes(PICTURE, format))
    for place, value in damage:
        data[place % len(data)] = value
    try:
        assert load_image(bytes(data), 96, 64).pixels.shape == (64, 96, 3)
    except vg.RequestError as error:
        assert "image" in str(error)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_every_orientation_equals_pillows(format, tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    data = file_bytes(PICTURE, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert np.array_equal(load_image(data, *upright.size).pixels, upright)
