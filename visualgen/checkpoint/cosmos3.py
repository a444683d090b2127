"""What a Cosmos3 checkpoint's JSON files declare, checked before any weights load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from visualgen.checkpoint.locate import Location, locate
from visualgen.checkpoint.profile import COSMOS3, COSMOS3_EDGE, Profile
from visualgen.errors import CheckpointError
from visualgen.files import PathLike, parse_json, read_text
from visualgen.hints import quote

BASE_SCHEDULER, DISTILLED_SCHEDULER = "UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    profile: Profile
    transformer: dict[str, Any]
    scheduler: dict[str, Any]
    sigmas: tuple[float, ...]  # a distilled model's fixed schedule; empty for a base model
    pixels_per_latent: int
    frames_per_latent: int
    use_system_prompt: bool
    native_flow_schedule: bool

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def distilled(self) -> bool:
        return bool(self.sigmas)


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = parse_json(read_text(path))
    except ValueError as error:
        raise CheckpointError(f"the model's {path.name} cannot be read: {error}") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return document


def read_sigmas(scheduler: dict[str, Any]) -> tuple[float, ...]:
    def refuse(rule: str) -> CheckpointError:
        return CheckpointError(f"scheduler/scheduler_config.json: {rule}")

    name, fixed = scheduler.get("_class_name") or BASE_SCHEDULER, scheduler.get("fixed_step_sampler_config") or {}
    sigmas = fixed.get("t_list") if isinstance(fixed, dict) else None
    if name not in (BASE_SCHEDULER, DISTILLED_SCHEDULER):
        raise refuse(f"the scheduler must be {BASE_SCHEDULER} or {DISTILLED_SCHEDULER} (got {quote(name)})")
    if not sigmas:
        if name == DISTILLED_SCHEDULER or scheduler.get("fixed_step_requires_explicit_sigmas"):
            raise refuse("a distilled model needs fixed_step_sampler_config.t_list")
        return ()
    if name == BASE_SCHEDULER:
        raise refuse(f"fixed_step_sampler_config.t_list needs {DISTILLED_SCHEDULER}, not {name}")
    if not scheduler.get("stochastic_sampling"):
        raise refuse("a distilled model needs stochastic_sampling: true")
    if fixed.get("sample_type") not in ("sde", None):
        raise refuse(f"fixed_step_sampler_config.sample_type must be 'sde' (got {quote(fixed['sample_type'])})")
    in_range = isinstance(sigmas, list) and all(isinstance(sigma, int | float) and 0 < sigma <= 1 for sigma in sigmas)
    if not in_range or sigmas != sorted(sigmas, reverse=True):
        raise refuse(f"fixed_step_sampler_config.t_list must descend within (0, 1] (got {quote(sigmas)})")
    bends = [key for key, value in scheduler.items() if key.startswith(("use_", "invert_", "shift_")) and value]
    if bends or scheduler.get("shift", 1) != 1:
        raise refuse(f"{bends[0] if bends else 'shift'} would move the steps away from t_list")
    return tuple(map(float, sigmas))


def read_profile(folder: Path, family: Profile) -> Profile:
    path = folder / "visualgen.json"
    try:
        return Profile.model_validate({**dict(family), **read_json(path)}) if path.exists() else family
    except ValidationError as error:
        problem = error.errors()[0]
        raise CheckpointError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def open_checkpoint(model: PathLike, revision: str | None = None) -> Checkpoint:
    location = locate(model, revision)
    folder = location.folder
    index = read_json(folder / "model_index.json")
    if "Cosmos3" not in f"{index.get('_class_name')} {index.get('transformer')}":
        raise CheckpointError(f"{location.name} is a {quote(index.get('_class_name'))}; only Cosmos3 is built so far")
    transformer, vae = read_json(folder / "transformer/config.json"), read_json(folder / "vae/config.json")
    scheduler = read_json(folder / "scheduler/scheduler_config.json")
    if transformer.get("quantization_config"):
        raise CheckpointError(f"{location.name} has a quantization_config: not built yet: quantized checkpoints")
    if (positions := transformer.get("position_embedding_type", "unified_3d_mrope")) != "unified_3d_mrope":
        raise CheckpointError(
            f"{location.name}: position_embedding_type must be unified_3d_mrope (got {quote(positions)})"
        )
    sigmas, edge = read_sigmas(scheduler), transformer.get("hidden_act") == "relu2"
    if sigmas and edge:
        raise CheckpointError(f"{location.name} is a distilled Cosmos3-Edge model, for which no recipe is published")
    return Checkpoint(
        location=location,
        profile=read_profile(folder, COSMOS3_EDGE if edge else COSMOS3),
        transformer=transformer,
        scheduler=scheduler,
        sigmas=sigmas,
        pixels_per_latent=vae.get("scale_factor_spatial") or 8,  # diffusers' defaults
        frames_per_latent=vae.get("scale_factor_temporal") or 4,
        use_system_prompt=bool(index.get("default_use_system_prompt")),
        native_flow_schedule=bool(index.get("use_native_flow_schedule")),
    )
