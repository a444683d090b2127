"""Turns a decoded video frame into upright 8-bit RGB, as a player would show it."""

import struct
from fractions import Fraction
from functools import cache

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from visualgen.errors import RequestError
from visualgen.media.images import to_rgb
from visualgen.media.readers.base import check_frame_size
from visualgen.media.video import CAREFUL

EXACT = CAREFUL | Interpolation.BITEXACT  # the same pixels on every CPU
UNTAGGED = "its colours are untagged, so they were read as BT.601"
UNSPECIFIED_MATRICES = (2, 3)  # 3 is reserved, and some cameras write it
READABLE_MATRICES = (0, 1, 4, 5, 6, 7, 9, *UNSPECIFIED_MATRICES)  # those that FFmpeg's scaler converts
BT601 = 5

Orientation = tuple[int, int, int, int]
# What makes a frame upright, and the phrase for it, by the signs of (a, b, c, d) in its display matrix.
TURNS = {
    (0, 1, -1, 0): (Image.Transpose.ROTATE_270, "turned 90 degrees clockwise"),
    (0, -1, 1, 0): (Image.Transpose.ROTATE_90, "turned 90 degrees anticlockwise"),
    (-1, 0, 0, -1): (Image.Transpose.ROTATE_180, "turned 180 degrees"),
    (-1, 0, 0, 1): (Image.Transpose.FLIP_LEFT_RIGHT, "mirrored left to right"),
    (1, 0, 0, -1): (Image.Transpose.FLIP_TOP_BOTTOM, "mirrored top to bottom"),
    (0, 1, 1, 0): (Image.Transpose.TRANSPOSE, "turned 90 degrees and mirrored"),
    (0, -1, -1, 0): (Image.Transpose.TRANSVERSE, "turned 90 degrees and mirrored"),
}
UPRIGHT = (1, 0, 0, 1)

HDR_CURVES: dict[int, str] = {ColorTrc.ARIB_STD_B67: "HLG", ColorTrc.SMPTE2084: "PQ"}
# The matrices from wider gamuts to BT.709, in linear light.
GAMUTS: dict[int, tuple[str, list[list[float]]]] = {
    ColorPrimaries.BT2020: (
        "BT.2020",
        [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    ),
    ColorPrimaries.SMPTE432: (
        "Display P3",
        [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
    ),
}
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
GAMMA = 2.4  # of an ordinary display (BT.1886)
WHITE_NITS = 203  # a white page, in HDR (BT.2408)
HLG_PEAK_NITS = 1000
KNEE = 0.5  # light above this share of white is compressed, to make room for highlights
ROWS_AT_ONCE = 32  # keeps the float copies of a 4K frame small


class FrameConverter:
    """Converts the frames of one video, in the way that its first frame calls for."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: Fraction | None, orientation: Orientation) -> None:
        if first.colorspace not in READABLE_MATRICES:
            raise RequestError(f"the video's colour matrix ({first.colorspace}) cannot be read: save it as BT.709")
        self.stored_size = (first.width, first.height)
        self.conversions: list[str] = []
        width, height = self.stored_size
        if pixel_aspect and pixel_aspect > 1:
            width = round(width * pixel_aspect)
        elif pixel_aspect:
            height = round(height / pixel_aspect)
        check_frame_size(width, height)
        self.square_size = (width, height)
        if self.square_size != self.stored_size:
            self.conversions.append(
                f"non-square pixels stretched from {first.width}x{first.height} to {width}x{height}"
            )

        self.turn = None
        if orientation != UPRIGHT:
            self.turn, phrase = TURNS[orientation]
            self.conversions.append(f"{phrase}, as its display matrix asks")
        is_sideways = orientation[0] == 0
        self.size = (height, width) if is_sideways else (width, height)
        self.conversions += describe_pixels(first)

    def convert(self, frame: av.VideoFrame, scaler: VideoReformatter) -> np.ndarray:
        """Return a frame's pixels. `scaler` keeps its tables from frame to frame, and belongs to one thread."""
        if frame.colorspace in UNSPECIFIED_MATRICES and not frame.format.is_rgb:
            frame.colorspace = BT601
        is_wide = frame.color_trc in HDR_CURVES or frame.color_primaries in GAMUTS
        source = top_field(frame) if frame.interlaced_frame else frame
        width, height = self.square_size
        if is_wide:
            deep = scaler.reformat(source, width, height, "rgb48le", interpolation=EXACT, threads=1).to_ndarray()
            image = Image.fromarray(to_bt709(deep, frame.color_trc, frame.color_primaries))
        elif frame.format.name in ("gray16le", "gray16be"):  # FFmpeg's own conversion is up to a level too bright
            deep = scaler.reformat(source, width, height, "gray16le", interpolation=EXACT, threads=1).to_ndarray()
            image, _steps = to_rgb(Image.fromarray(deep))
        elif has_alpha(frame):
            rgba = scaler.reformat(source, width, height, "rgba", interpolation=EXACT, threads=1).to_ndarray()
            white = Image.new("RGBA", self.square_size, "white")
            image = Image.alpha_composite(white, Image.fromarray(rgba)).convert("RGB")
        else:
            rgb = scaler.reformat(source, width, height, "rgb24", interpolation=EXACT, threads=1).to_ndarray()
            if self.turn is None:
                return np.array(rgb)  # a copy, since the decoder may still predict from this frame
            image = Image.fromarray(rgb)
        return np.array(image if self.turn is None else image.transpose(self.turn))


def read_orientation(frame: av.VideoFrame) -> Orientation:
    """Return the signs of the four entries of the display matrix that turn and mirror."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    largest = max(abs(a), abs(b), abs(c), abs(d))
    if largest == 0:
        return UPRIGHT
    a, b, c, d = (int(np.sign(entry)) if abs(entry) > largest / 50 else 0 for entry in (a, b, c, d))
    if (a, b, c, d) != UPRIGHT and (a, b, c, d) not in TURNS:
        raise RequestError(f"the video asks to be turned by {frame.rotation} degrees: only right angles are read")
    return a, b, c, d


def has_alpha(frame: av.VideoFrame) -> bool:
    return any(component.is_alpha for component in frame.format.components) and not frame.format.has_palette


def describe_pixels(frame: av.VideoFrame) -> list[str]:
    """Return a phrase for each way in which a frame is not ordinary 8-bit video."""
    phrases = []
    layout = frame.format
    is_grey = len(layout.components) < 3 and not layout.has_palette
    is_yuv = len(layout.components) >= 3 and not layout.is_rgb
    bits = layout.components[0].bits
    if frame.interlaced_frame:
        phrases.append("deinterlaced, by keeping each frame's top field")
    if bits > 8:
        phrases.append(f"scaled from {bits} bits to 8")
    if is_grey:
        phrases.append("converted from grey to RGB")
    if is_yuv and frame.colorspace in UNSPECIFIED_MATRICES:
        phrases.append(UNTAGGED)
    if is_yuv and frame.color_range == ColorRange.JPEG:
        phrases.append("read as full range")
    if frame.color_trc in HDR_CURVES:
        phrases.append(f"HDR ({HDR_CURVES[frame.color_trc]}) tone-mapped to standard range")
    if frame.color_primaries in GAMUTS:
        name, _matrix = GAMUTS[frame.color_primaries]
        phrases.append(f"colours converted from {name} to BT.709")
    if has_alpha(frame):
        phrases.append("any transparent parts laid on white")
    return phrases


def top_field(frame: av.VideoFrame) -> av.VideoFrame:
    """Keep every other row. With a deinterlacer that looks at neighbours, pixels would depend on where we began."""
    graph = av.filter.Graph()
    layout = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
    source = graph.add("buffer", f"{layout}:colorspace={frame.colorspace}:range={frame.color_range}")
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


@cache
def light_table(curve: int) -> np.ndarray:
    """Return the linear light of each 16-bit level, with white at 1. For HLG it is the scene's, with its peak at 1."""
    signal = np.linspace(0, 1, 1 << 16)
    if curve == ColorTrc.SMPTE2084:  # the constants of both curves are BT.2100's
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        light = nits / WHITE_NITS
    elif curve == ColorTrc.ARIB_STD_B67:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:
        light = signal**GAMMA
    return light.astype(np.float32)


def to_bt709(deep: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """Convert 16-bit RGB with an HDR curve or a wide gamut to ordinary 8-bit RGB."""
    pixels = np.empty(deep.shape, np.uint8)
    for top in range(0, len(deep), ROWS_AT_ONCE):
        light = light_table(curve).take(deep[top : top + ROWS_AT_ONCE])
        if curve == ColorTrc.ARIB_STD_B67:  # a display adds a gamma of 1.2 to the scene's luminance
            light *= (HLG_PEAK_NITS / WHITE_NITS * (light @ BT2020_LUMA) ** 0.2)[..., None]
        if primaries in GAMUTS:
            _name, matrix = GAMUTS[primaries]
            light = light @ np.array(matrix, np.float32).T
        if curve in HDR_CURVES:
            light *= highlight_gain(light)[..., None]
        pixels[top : top + ROWS_AT_ONCE] = np.rint(255 * light.clip(0, 1) ** (1 / GAMMA))
    return pixels


def highlight_gain(light: np.ndarray) -> np.ndarray:
    """Return the factor that eases each pixel's brightest channel towards 1. One factor for all three keeps the hue."""
    brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], KNEE))
    excess = (brightest - KNEE) / (1 - KNEE)
    return (KNEE + (1 - KNEE) * excess / (1 + excess)) / brightest
