"""From `cpu_offload_config` to the groups of components that take turns on the device."""

from collections.abc import Sequence

from visualgen.config.execution import CpuOffloadConfig
from visualgen.errors import ConfigError
from visualgen.hints import quote, suggest

ALIASES = {"denoising_transformer": "transformer", "denoising_transformer_2": "transformer_2"}


def find_stages(
    config: CpuOffloadConfig, components: Sequence[str], default: Sequence[str], *, strict: bool = True
) -> list[tuple[str, ...]]:
    if not config.enable:
        return []
    listed = [[stage] if isinstance(stage, str) else stage for stage in config.stages or default]
    stages = [tuple(ALIASES.get(name, name) for name in stage) for stage in listed]
    for name in (name for stage in stages for name in stage if strict and name not in components):
        raise ConfigError(
            f"cpu_offload_config.stages: this model has no {quote(name)}; "
            f"it has {', '.join(components)}{suggest(name, components)}"
        )
    return stages
