"""Fetches, decodes and sizes users' images, and encodes ours."""

from __future__ import annotations

import hashlib
import io
import math
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from visualgen.errors import RequestError, quote

if TYPE_CHECKING:  # numpy is imported where it is used: it would be a fifth of `visualgen check` on a prompt
    import numpy as np

MAX_IMAGE_BYTES = 50 << 20
MAX_IMAGE_PIXELS = 65_000_000  # what is decoded at most. A "64-megapixel" photo has up to 9280x6944, which is 64.4
MAX_JPEG_PIXELS = 210_000_000  # a JPEG can be decoded at half its width and height. "200 megapixels" is 16320x12240
FULL_SIZE = "visualgen_full_size"  # the key in an image's `info` for its size before it was halved
FETCH_SECONDS = 30
NOTE_KEY = "visualgen"  # the name of the PNG text chunk that carries a receipt
READABLE = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
# What makes an image upright, for each EXIF orientation. 1 is upright already.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class InputImage:
    """A user's image, ready for the model, and what was done to it."""

    pixels: np.ndarray  # at the output's size
    sha256: str  # of the file as it was sent
    size: tuple[int, int]  # width and height once upright, before scaling
    crop: tuple[int, ...]  # left, top, right and bottom of the part that is used
    conversions: tuple[str, ...]


def fetch_image(url: str, name: str = "image_reference") -> bytes:
    return fetch_file(url, name, MAX_IMAGE_BYTES)


def fetch_file(url: str, name: str, limit: int) -> bytes:
    """Download a reference. Redirects are refused, since they could lead away from an address that a server allows."""
    import requests  # it is slow to import
    import urllib3

    data = bytearray()
    deadline = time.monotonic() + FETCH_SECONDS
    try:
        with requests.get(url, stream=True, allow_redirects=False, timeout=FETCH_SECONDS) as reply:
            if reply.is_redirect:
                raise ValueError("redirects are not followed")
            if reply.status_code != 200:
                raise ValueError(f"it answered {reply.status_code}")
            while chunk := reply.raw.read1(1 << 16, decode_content=True):
                data += chunk
                if len(data) > limit or time.monotonic() > deadline:
                    raise ValueError(f"it is past the limit of {limit >> 20} MiB or {FETCH_SECONDS} s")
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise RequestError(f"{name}: cannot fetch {quote(url)} ({type(error).__name__})") from None
    except ValueError as error:
        raise RequestError(f"{name}: cannot fetch {quote(url)}: {error}") from None
    return bytes(data)


def is_video(data: bytes) -> bool:
    """Recognise MP4, AVI and Matroska files by their first bytes."""
    brand = data[8:12]
    if data[4:8] == b"ftyp":
        return brand not in (b"avif", b"heic", b"heix", b"mif1")  # these photos share MP4's container
    return brand == b"AVI " or data.startswith(b"\x1a\x45\xdf\xa3")


def read_header(data: bytes) -> Image.Image:
    """Open an image without decoding its pixels.

    This is `Image.open` without its warning about large images. We refuse those ourselves, and a warning cannot be
    silenced for one thread alone.
    """
    Image.preinit()  # registers the common formats
    for format in READABLE:
        if format not in Image.OPEN:
            Image.init()  # registers the rest, which takes longer
        open_format, accepts = Image.OPEN[format]
        if accepts and accepts(data[:16]) is True:  # it gives a text if Pillow was built without the format
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # how a plugin disowns a file
                return open_format(io.BytesIO(data), "")
    raise UnidentifiedImageError


def limit_pixels(image: Image.Image) -> None:
    """Have a JPEG that is past the limit decoded at half its size, and refuse any other such image."""
    width, height = image.size
    # The decoder holds all of a progressive JPEG in memory, at whatever size it is asked for.
    can_be_halved = isinstance(image, JpegImagePlugin.JpegImageFile) and not image.info.get("progressive")
    if can_be_halved and MAX_IMAGE_PIXELS < width * height <= MAX_JPEG_PIXELS:
        image.draft(None, (width // 2, height // 2))
        image.info[FULL_SIZE] = (width, height)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError


def open_image(data: bytes) -> Image.Image:
    """Decode an image file. Its size is checked from its header first."""
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError(f"the image is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    try:
        image = read_header(data)
        limit_pixels(image)
        # A phone's JPEG may carry a depth map or a preview as a second frame.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise ValueError("it has several frames; save the one to start from by itself")
        image.load()
        image.getexif()  # so that broken tags fail here
    except UnidentifiedImageError:
        raise RequestError(f"the file is not a recognized image: send one of {', '.join(READABLE)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(
            f"the image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels, "
            f"or {MAX_JPEG_PIXELS:,} for a JPEG that is not progressive: scale it down"
        ) from None
    except Exception as error:  # decoders raise many kinds on broken files
        raise RequestError(f"the image could not be decoded: {error}") from None
    return image


def to_rgb(image: Image.Image) -> tuple[Image.Image, list[str]]:
    """Convert to upright, 8-bit, opaque sRGB. Also returns a phrase for each step that this took."""
    steps = []
    full_size = image.info.get(FULL_SIZE)
    if isinstance(full_size, tuple):  # a PNG's text chunks are in `info` too, under any name
        steps.append(f"decoded at half of its {full_size[0]}x{full_size[1]} pixels")
    profile = image.info.get("icc_profile")
    # Pillow's exif_transpose also rewrites the other tags, and fails on one that a camera mistyped.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation in TURNS:
        image = image.transpose(TURNS[orientation])
        steps.append("turned upright by its EXIF orientation")
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it to white
        import numpy as np

        levels = (np.asarray(image).astype(np.uint32) + 128) // 257  # 65535 / 257 = 255
        image = Image.fromarray(levels.astype(np.uint8))
        steps.append("scaled from 16 bits to 8")
    elif image.mode in ("I", "F"):
        raise RequestError("the image holds 32-bit values, whose range is unknown: save it with 8 or 16 bits")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        image = image.convert("RGB")
    if image.mode != "RGB":
        steps.append(f"converted from {image.mode} to RGB")
    if profile and image.mode in ("RGB", "CMYK", "LAB"):
        image = apply_profile(image, profile, steps)
    if image.mode != "RGB":  # otherwise this would only copy it
        image = image.convert("RGB")
    if alpha and alpha.getextrema() != (255, 255):
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
        steps.append("transparent parts laid on white")
    return image, steps


def apply_profile(image: Image.Image, profile: bytes, steps: list[str]) -> Image.Image:
    """Convert from an ICC colour profile to sRGB, and add what was done to `steps`."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in (source.profile.profile_description or ""):
            converted = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
            assert converted  # None is for a conversion in place
            image = converted
            steps.append("converted from its colour profile to sRGB")
    except (OSError, ImageCms.PyCMSError):
        steps.append("its colour profile is unusable, so it was read as sRGB")
    return image


class Covering(NamedTuple):
    """A picture's size once it is scaled to cover an output, and the output's box within that."""

    width: int
    height: int
    box: tuple[int, int, int, int]


def plan_covering(size: tuple[int, int], width: int, height: int) -> Covering:
    scale = max(width / size[0], height / size[1])
    scaled_width = math.ceil(size[0] * scale)
    scaled_height = math.ceil(size[1] * scale)
    if scaled_width * scaled_height > MAX_IMAGE_PIXELS:
        raise RequestError(f"the {size[0]}x{size[1]} image is too thin to cover {width}x{height}")
    left = (scaled_width - width) // 2
    top = (scaled_height - height) // 2
    return Covering(scaled_width, scaled_height, (left, top, left + width, top + height))


def cover(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scale uint8 RGB until it covers the output, and keep the centre, as upstream does. It is never stretched."""
    if pixels.shape[:2] == (height, width):
        return pixels
    return cover_image(Image.fromarray(pixels), width, height)


def cover_image(image: Image.Image, width: int, height: int) -> np.ndarray:
    """Do as `cover` does, without the copies that an array of a large photo would take."""
    import numpy as np

    covering = plan_covering(image.size, width, height)
    scaled = image.resize((covering.width, covering.height), Image.Resampling.LANCZOS)
    return np.array(scaled.crop(covering.box))


def cover_crop(size: tuple[int, int], width: int, height: int) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of the part that `cover` keeps of a picture of this (width, height)."""
    covering = plan_covering(size, width, height)
    left, top, right, bottom = covering.box
    return (
        round(left * size[0] / covering.width),
        round(top * size[1] / covering.height),
        round(right * size[0] / covering.width),
        round(bottom * size[1] / covering.height),
    )


def load_image(data: bytes, width: int, height: int) -> InputImage:
    """Decode an image, and make it cover the output."""
    image, steps = to_rgb(open_image(data))
    crop = cover_crop(image.size, width, height)
    pixels = cover_image(image, width, height)
    return InputImage(pixels, hashlib.sha256(data).hexdigest(), image.size, crop, tuple(steps))


def load_whole_image(data: bytes) -> InputImage:
    """Decode an image, and keep its size."""
    import numpy as np

    image, steps = to_rgb(open_image(data))
    return InputImage(np.array(image), hashlib.sha256(data).hexdigest(), image.size, (0, 0, *image.size), tuple(steps))


def encode_image(pixels: np.ndarray, format: str, quality: int = 95, note: str | None = None) -> bytes:
    """Encode uint8 pixels (H, W, 3). Only a PNG keeps the note."""
    buffer = io.BytesIO()
    texts = PngImagePlugin.PngInfo()
    if note:
        texts.add_text(NOTE_KEY, note)
    Image.fromarray(pixels).save(buffer, format, quality=quality, pnginfo=texts)
    return buffer.getvalue()


def portable_image(image: bytes | Image.Image | np.ndarray) -> bytes:
    """Return a PNG or a JPEG, the only kinds that trtllm-serve reads. Files of those kinds go as they are.

    Any other image becomes a PNG, unless that would be past the limits: a large photo becomes a JPEG.
    """
    import numpy as np

    if isinstance(image, bytes):
        if image.startswith((b"\x89PNG", b"\xff\xd8")):
            return image
        image = open_image(image)
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)):
            raise RequestError(f"an image array must be uint8 (height, width, 3) (got {pixels.dtype} {pixels.shape})")
        image = Image.fromarray(pixels)
    rgb, _steps = to_rgb(image)
    pixels = np.asarray(rgb)
    if rgb.width * rgb.height <= MAX_IMAGE_PIXELS:
        png = encode_image(pixels, "png")
        if len(png) <= MAX_IMAGE_BYTES:
            return png
    return encode_image(pixels, "jpeg")
