"""How far a clip of several chunks has come. The engine writes that down, and a server reads it without torch."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from visualgen.request.receipt import Receipt

PROGRESS_FILE = "progress.safetensors"


class Progress(BaseModel):
    """Another format, like another request, starts the clip afresh: the folder is only a saving of time."""

    format: Literal[1] = 1
    request: str  # a hash of the model, the request and its inputs
    chunks_done: int = 0
    shapes: dict[str, tuple[int, ...]] = {}  # of what each raw file holds so far
    sample_rate: int | None = None
    receipt: Receipt | None = None


def chunks_done(folder: Path) -> int:
    """Count the finished chunks in a folder."""
    try:
        with safe_open(folder / PROGRESS_FILE, "np") as file:
            return Progress.model_validate_json(file.metadata()["progress"]).chunks_done
    except (OSError, SafetensorError, ValueError):
        return 0
