"""The page: one HTML file that holds the figures and every clip, and so can be sent to someone as it is."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import jinja2
import numpy as np
import yaml

from visualgen.compare.report import CompareReport, format_bytes, format_psnr, format_seconds
from visualgen.compare.rounds import SideRuns
from visualgen.media.formats import MEDIA_TYPES, encode

TEMPLATE = Path(__file__).with_name("page.html.jinja")
SIGNATURE = '<meta name="generator" content="visualgen compare">'
BRIGHTER = 8  # how much a difference is amplified
# Whatever is done to one clip of a row is done to the others. The page allows no other script.
SCRIPT = """
for (const row of document.querySelectorAll(".pictures")) {
  const clips = [...row.querySelectorAll("video")];
  let paused = true;
  const follow = (event) => {
    // Events come late. That of a clip which only began its loop again must not undo a pause of another.
    const leader = clips.find((clip) => clip.paused !== paused) ?? event.target;
    paused = leader.paused;
    for (const other of clips) {
      if (paused) other.pause(); // before the seek, or it runs on a little past that time
      else other.play().catch(() => {});
      const slack = paused ? 0.001 : 0.1;
      if (Math.abs(other.currentTime - leader.currentTime) > slack) other.currentTime = leader.currentTime;
    }
  };
  for (const clip of clips) {
    for (const name of ["play", "pause", "seeking"]) clip.addEventListener(name, follow);
  }
}
"""


class SidePicture(NamedTuple):
    """What one side made for one request. The two files are data URIs."""

    side: str
    psnr: float | None  # None for the reference
    media: str
    difference: str | None  # from the reference; None if there is none
    frame: int  # whose difference is shown, from 0


def is_our_page(path: Path) -> bool:
    """Say whether `compare` wrote this file."""
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(200)


def data_uri(frames: np.ndarray, frame_rate: float) -> str:
    format = "mp4" if len(frames) > 1 else "png"
    return f"data:{MEDIA_TYPES[format]};base64,{base64.b64encode(encode(frames, format, frame_rate)).decode()}"


def difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.abs(a.astype(np.int16) - b)


def pictures_for(request: int, report: CompareReport, all_runs: Sequence[SideRuns]) -> list[SidePicture]:
    """Encode each finished side's frames, and the frame in which they differ most from the reference's."""
    if report.reference is None:
        return []
    frame_rate = report.requests[request].frame_rate
    wanted = np.load(all_runs[report.reference].frames_files[request])
    pictures = []
    for number, side in enumerate(report.sides):
        if side.failure:
            continue
        frames = np.load(all_runs[number].frames_files[request])
        distances = [difference(ours, theirs).sum() for ours, theirs in zip(frames, wanted, strict=True)]
        worst = int(np.argmax(distances))
        brightened = (BRIGHTER * difference(frames[worst], wanted[worst])).clip(max=255).astype(np.uint8)
        picture = SidePicture(
            side=side.name,
            psnr=None if number == report.reference else side.psnr[request],
            media=data_uri(frames, frame_rate),
            difference=data_uri(brightened[None], frame_rate) if distances[worst] else None,
            frame=worst,
        )
        pictures.append(picture)
    return pictures


def render_page(report: CompareReport, all_runs: Sequence[SideRuns]) -> bytes:
    """Fill in the template, which escapes every value."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "seconds": format_seconds,
        "bytes": format_bytes,
        "psnr": format_psnr,
        "median": median,
        "yaml": lambda config: yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
    }
    page = environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        report=report,
        finished=[side for side in report.sides if not side.failure],
        slowest=max((seconds for side in report.sides for seconds in side.seconds), default=0),
        pictures=[pictures_for(request, report, all_runs) for request in range(len(report.requests))],
        brighter=BRIGHTER,
        script=SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")
