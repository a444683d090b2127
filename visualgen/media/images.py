"""The one loader of users' images, and the one writer of ours."""

from __future__ import annotations

import hashlib
import io
import math
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from visualgen.errors import RequestError

if TYPE_CHECKING:  # numpy is imported where it is used: it would be a fifth of `visualgen check` on a prompt
    import numpy as np

MAX_IMAGE_BYTES = 50 << 20
MAX_IMAGE_PIXELS = 64_000_000
NOTE_KEY = "visualgen"
READABLE = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")


@dataclass(frozen=True)
class InputImage:
    pixels: np.ndarray  # at the output's size
    sha256: str  # of the file as it was sent
    size: tuple[int, int]  # width and height once upright, before scaling
    crop: tuple[int, ...]  # left, top, right and bottom of the part that is used
    conversions: tuple[str, ...]


def is_video(data: bytes) -> bool:
    """MP4, AVI or Matroska. AVIF and HEIC photos share MP4's container, but not its brands."""
    photo = data[8:12] in (b"avif", b"heic", b"heix", b"mif1")
    return (data[4:8] == b"ftyp" and not photo) or data[8:12] == b"AVI " or data.startswith(b"\x1a\x45\xdf\xa3")


def open_image(data: bytes) -> Image.Image:
    too_large = RequestError(f"the image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels")
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError(f"the image is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    try:
        with warnings.catch_warnings(action="ignore"):  # ours is the stricter limit, and bad metadata does no harm
            image = Image.open(io.BytesIO(data), formats=READABLE)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            # A phone's JPEG may carry a depth map or a preview as a second frame.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise ValueError("it has several frames; save the one to start from by itself")
            image.load()
            image.getexif()
    except UnidentifiedImageError:
        raise RequestError(f"the file is not a recognized image: send one of {', '.join(READABLE)}") from None
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # decoders raise many kinds on broken files
        raise RequestError(f"the image could not be decoded: {error}") from None
    return image


def to_rgb(image: Image.Image) -> tuple[Image.Image, list[str]]:
    """Upright, 8-bit, opaque sRGB, and a word on each step that this took."""
    steps, profile = [], image.info.get("icc_profile")
    # Pillow's exif_transpose also rewrites the other tags, and fails on one that a camera mistyped.
    if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
        image = image.transpose(Image.Transpose[TURNS[int(orientation) - 2]])
        steps.append("turned upright by its EXIF orientation")
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it to white
        import numpy as np

        image = Image.fromarray(((np.asarray(image).astype(np.uint32) + 128) // 257).astype(np.uint8))
        steps.append("scaled from 16 bits to 8")
    elif image.mode in ("I", "F"):
        raise RequestError("the image holds 32-bit values, whose range is unknown: save it with 8 or 16 bits")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image, alpha = image.convert("RGB"), image.getchannel("A")
    if image.mode != "RGB":
        steps.append(f"converted from {image.mode} to RGB")
    if profile and image.mode in ("RGB", "CMYK", "LAB"):
        image = apply_profile(image, profile, steps)
    image = image.convert("RGB")
    if alpha and alpha.getextrema() != (255, 255):
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
        steps.append("transparent parts laid on white")
    return image, steps


def apply_profile(image: Image.Image, profile: bytes, steps: list[str]) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in (source.profile.profile_description or ""):
            image = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
            steps.append("converted from its colour profile to sRGB")
    except (OSError, ImageCms.PyCMSError):
        steps.append("its colour profile is unusable, so it was read as sRGB")
    return image


def load_image(data: bytes, width: int, height: int) -> InputImage:
    """Scale the image until it covers the output, and keep the centre, as upstream does. It is never stretched."""
    image, steps = to_rgb(open_image(data))
    scale = max(width / image.width, height / image.height)
    covering = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    if math.prod(covering) > MAX_IMAGE_PIXELS:
        raise RequestError(f"the {image.width}x{image.height} image is too thin to cover {width}x{height}")
    left, top = (covering[0] - width) // 2, (covering[1] - height) // 2
    box = (left, top, left + width, top + height)
    import numpy as np

    pixels = np.array(image.resize(covering, Image.Resampling.LANCZOS).crop(box))
    crop = tuple(round(edge * image.size[n % 2] / covering[n % 2]) for n, edge in enumerate(box))
    return InputImage(pixels, hashlib.sha256(data).hexdigest(), image.size, crop, tuple(steps))


def encode_image(pixels: np.ndarray, format: str, quality: int = 95, note: str | None = None) -> bytes:
    """Only a PNG keeps the note."""
    buffer, texts = io.BytesIO(), PngImagePlugin.PngInfo()
    if note:
        texts.add_text(NOTE_KEY, note)
    Image.fromarray(pixels).save(buffer, format, quality=quality, pnginfo=texts)
    return buffer.getvalue()


def portable_image(image: bytes | Image.Image | np.ndarray) -> bytes:
    """A PNG or a JPEG, the only kinds that trtllm-serve reads. Those two go as they are."""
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
    return encode_image(np.asarray(to_rgb(image)[0]), "png")
