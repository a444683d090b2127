"""A *side* is one of the set-ups that are compared: a config file, with the flags that a config cannot hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from visualgen.errors import ConfigError, RequestError, excerpt, quote, suggest
from visualgen.execution.dtypes import ITEMSIZES
from visualgen.guardrail.policy import Policy
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.service import Service, open_service

WORDS = ("default", "fast", *ITEMSIZES)


class UnplannedRequest(NamedTuple):
    prompt: str
    params: VisualGenParams


@dataclass(frozen=True)
class SideSpec:
    """What an argument such as `fp8.yaml+fast` says."""

    name: str
    config: Path | None
    fast: bool
    dtype: str | None


@dataclass(frozen=True)
class Side:
    name: str
    service: Service
    plans: list[Plan]  # one for each request


def parse_side(argument: str) -> SideSpec:
    """Take the known words off the end of an argument. What is left names a file, which may have a + of its own."""
    parts = argument.split("+")
    words = []
    while parts and parts[-1] in WORDS:
        words.append(parts.pop())
    dtypes = [word for word in words if word in ITEMSIZES]
    if len(dtypes) > 1:
        raise ConfigError(f"{quote(argument)} names more than one dtype")
    config = Path("+".join(parts)).expanduser() if parts else None
    is_mistyped_file = parts and len(parts) == 1 and "." in parts[0]  # its reader suggests a neighbour
    if config and (config.is_dir() or not config.exists()) and not is_mistyped_file:
        raise ConfigError(
            f"{quote(argument)} is not a side: there is no such file{suggest(parts[-1], WORDS)}\n"
            f"Give one config file, one of the words {', '.join(WORDS)}, or a file and then words, as in my.yaml+fast"
        )
    return SideSpec(argument, config, fast="fast" in words, dtype=dtypes[0] if dtypes else None)


def open_side_service(spec: SideSpec, model: str, device: str | None, dtype: str | None, policy: Policy) -> Service:
    """Check a side's config against the model. `dtype` is for a side that names none."""
    try:
        return open_service(model, spec.config, device, policy, dtype=spec.dtype or dtype, fast=spec.fast)
    except ConfigError as error:
        if spec.config is None or str(error).startswith(f"{excerpt(spec.config)}: "):
            raise
        raise ConfigError(f"{excerpt(spec.name)}: {error}") from None


def admit_requests(
    specs: Sequence[SideSpec], services: Sequence[Service], requests: Sequence[UnplannedRequest]
) -> list[Side]:
    """Plan every request for every side, as a side's ranks may refuse a shape that the others take."""
    sides: list[Side] = []
    for spec, service in zip(specs, services, strict=True):
        try:
            plans = [service.admit(request.prompt, request.params) for request in requests]
        except RequestError as error:
            if not sides and service.args.parallel_config.ranks == 1:  # the request is at fault, not the side
                raise
            raise RequestError(f"{spec.name}: {error}") from None
        if sides and [plan.shape for plan in plans] != [plan.shape for plan in sides[0].plans]:
            raise RequestError(
                f"{spec.name} and {sides[0].name} have different default shapes: give --size and --num_frames"
            )
        sides.append(Side(spec.name, service, plans))
    return sides
