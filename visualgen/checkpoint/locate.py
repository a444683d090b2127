"""From a model's name to its folder: a bundled model, a path or a Hub id."""

import re
from dataclasses import dataclass
from pathlib import Path

from visualgen.errors import CheckpointError
from visualgen.files import PathLike
from visualgen.hints import quote, suggest

BUNDLED = {name: Path(__file__).parent / "bundled" / name for name in ("pocket", "pocket-4step")}
# Wildcards also catch transformer_2 and tokenizer_2. Cosmos3's sound_tokenizer and vision_encoder are left behind.
PARTS = ("transformer*", "vae", "text_encoder*", "image_encoder")
SMALL_FILES = ["*model_index.json", "visualgen.json", *(f"{part}/*.json" for part in PARTS)]
SMALL_FILES += ["scheduler/*.json", "image_processor/*.json", "text_tokenizer/*", "tokenizer*/*"]
WEIGHTS = [f"{part}/*.safetensors" for part in PARTS]


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path
    commit: str | None = None  # of a Hub model, whose weights may still have to be fetched

    def with_weights(self) -> Path:
        return download(self.name, self.commit, SMALL_FILES + WEIGHTS) if self.commit else self.folder


def download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    import huggingface_hub  # slow to import, and most runs never need it

    try:
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub's errors share no base class
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"there is no folder {Path(repo).absolute()}, and {repo} could not be fetched from the Hub "
            f"(a gated model needs its licence accepted and `hf auth login`): {reason}"
        ) from error


def is_hub_id(model: PathLike) -> bool:
    """A folder of the same name wins."""
    return isinstance(model, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not Path(model).exists()


def adapter_files(path: Path) -> list[Path]:
    return sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path] * path.exists()


def locate(model: PathLike, revision: str | None = None) -> Location:
    name, folder = str(model), Path(model).expanduser().absolute()
    if isinstance(model, str) and name in BUNDLED:
        return Location(name, BUNDLED[name])
    if name and folder.is_dir():
        return Location(name, folder)
    if is_hub_id(model):
        snapshot = download(name, revision, SMALL_FILES)
        return Location(name, snapshot, commit=snapshot.name)
    raise CheckpointError(
        f"{quote(name)} is not a model: there is no folder {folder}, and it is neither a Hub id (owner/name) "
        f"nor {' or '.join(BUNDLED)}{suggest(name, BUNDLED)}"
    )


def checkpoint_path(model: PathLike, *, revision: str | None = None) -> Path:
    """The model's folder. For a Hub id, the parts that visualgen runs are downloaded first."""
    return locate(model, revision).with_weights()
