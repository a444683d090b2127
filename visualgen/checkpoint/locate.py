"""From a model's name to its folder: a bundled model, a path or a Hub id."""

import re
from dataclasses import dataclass
from pathlib import Path

from visualgen.checkpoint.index import PARTS
from visualgen.checkpoint.unsupported import ROOT_FILES, refuse_unsupported_kinds
from visualgen.errors import CheckpointError, quote, suggest
from visualgen.files import PathLike

BUNDLED = {name: Path(__file__).parent / "bundled" / name for name in ("pocket", "pocket-4step")}
# Fingerprints cover these two lists, and stored jobs name fingerprints: a new pattern here would disown those jobs.
SMALL_FILES = ["*model_index.json", "visualgen.json", *(f"{part}/*.json" for part in PARTS)]
SMALL_FILES += ["scheduler/*.json", "image_processor/*.json", "text_tokenizer/*", "tokenizer*/*"]
WEIGHTS = [f"{part}/*.safetensors" for part in PARTS]


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path
    commit: str | None = None  # of a Hub model, whose weights may still have to be fetched

    def with_weights(self) -> Path:
        if self.commit:
            from visualgen.checkpoint import hub  # huggingface_hub is slow to import, and most runs never need it

            hub.fetch_weights(self.name, self.folder)
        return self.folder


def download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder of any repository, with the files that match."""
    from visualgen.checkpoint import hub

    return hub.download(repo, revision, patterns)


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
        from visualgen.checkpoint import hub

        snapshot = hub.fetch_small_files(name, revision, SMALL_FILES + ROOT_FILES)
        return Location(name, snapshot, commit=snapshot.name)
    raise CheckpointError(
        f"{quote(name)} is not a model: there is no folder {folder}, and it is neither a Hub id (owner/name) "
        f"nor {' or '.join(BUNDLED)}{suggest(name, BUNDLED)}"
    )


def checkpoint_path(model: PathLike, *, revision: str | None = None) -> Path:
    """The model's folder. For a Hub id, the parts that visualgen runs are downloaded first."""
    location = locate(model, revision)
    if location.commit:
        refuse_unsupported_kinds(location.name, location.folder)
    return location.with_weights()
