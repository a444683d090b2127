"""What a checkpoint's JSON files declare, checked before any weights load."""

from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from visualgen.checkpoint.families.cosmos3 import COSMOS3
from visualgen.checkpoint.families.flux import FLUX
from visualgen.checkpoint.families.qwen_image import QWEN_IMAGE
from visualgen.checkpoint.families.wan import WAN
from visualgen.checkpoint.family import Family, Files, Traits
from visualgen.checkpoint.index import Json, is_component, read_index, read_json
from visualgen.checkpoint.locate import Location, locate
from visualgen.checkpoint.profile import Profile
from visualgen.checkpoint.unsupported import refuse_unsupported_kinds
from visualgen.errors import CheckpointError, quote
from visualgen.files import PathLike

FAMILIES = (COSMOS3, WAN, FLUX, QWEN_IMAGE)


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Traits):
    location: Location
    family: Family
    files: Files

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def distilled(self) -> bool:
        return bool(self.sigmas)

    @property
    def is_cosmos3(self) -> bool:
        return self.family.name == COSMOS3.name

    @property
    def has_wan_vae(self) -> bool:
        return self.files.vae.get("_class_name", "AutoencoderKLWan") == "AutoencoderKLWan"

    def latent_grid(self, num_frames: int, height: int, width: int) -> tuple[int, int, int]:
        pixels = self.pixels_per_latent
        return (num_frames - 1) // self.frames_per_latent + 1, height // pixels, width // pixels

    def token_grid(self, num_frames: int, height: int, width: int) -> tuple[int, int, int]:
        frames, rows, columns = self.latent_grid(num_frames, height, width)
        return frames, -(-rows // self.patch), -(-columns // self.patch)


def read_profile(folder: Path, family: Profile) -> Profile:
    path = folder / "visualgen.json"
    try:
        return Profile.model_validate({**dict(family), **read_json(path)}) if path.exists() else family
    except ValidationError as error:
        problem = error.errors()[0]
        raise CheckpointError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def find_family(name: str, index: Json) -> Family:
    for family in FAMILIES:
        if index.get("_class_name") in family.pipelines + family.modular_pipelines:
            return family
    if "Cosmos3" in str(index.get("transformer")):  # its pipeline has had several names, and we use none of them
        return COSMOS3
    known = ", ".join(family.name for family in FAMILIES)
    raise CheckpointError(f"{name} is a {quote(index.get('_class_name'))}; only these are built: {known}")


def published_name(location: Location) -> str:
    """Some traits follow from the name. In a Hub cache, a folder is models--OWNER--NAME/snapshots/COMMIT."""
    if location.commit:
        return location.name
    folder = location.folder
    in_cache = folder.match("models--*/snapshots/*")
    return folder.parent.parent.name if in_cache else folder.name


def open_checkpoint(model: PathLike, revision: str | None = None) -> Checkpoint:
    location = locate(model, revision)
    folder = location.folder
    refuse_unsupported_kinds(location.name, folder)
    index = read_index(folder)
    family = find_family(location.name, index)
    denoisers = ["transformer", "transformer_2"] if is_component(index.get("transformer_2")) else ["transformer"]
    files = Files(
        name=published_name(location),
        index=index,
        denoisers={name: read_json(folder / name / "config.json") for name in denoisers},
        vae=read_json(folder / "vae/config.json"),
        scheduler=read_json(folder / "scheduler/scheduler_config.json"),
    )
    traits = family.describe(files)
    traits = replace(traits, profile=read_profile(folder, traits.profile))
    return Checkpoint(**vars(traits), location=location, family=family, files=files)
