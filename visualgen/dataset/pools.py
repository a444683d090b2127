"""Chooses what makes a batch's rows: a server of its own, some that are running, or a Ray cluster."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from visualgen.checkpoint.locate import BUNDLED
from visualgen.client.bodies import check_positive
from visualgen.config.args import changed_keys
from visualgen.dataset.checking import LocalChecker, RemoteChecker
from visualgen.dataset.dispatch import Servers
from visualgen.dataset.endpoints import ChildEndpoint, Endpoint, ServedModel
from visualgen.dataset.entries import ModelIdentity
from visualgen.dataset.on_ray import ActorSettings, ray_actors
from visualgen.dataset.one_setup import ADVICE
from visualgen.dataset.outcomes import Workers
from visualgen.dataset.row import BatchRow
from visualgen.dataset.setups import check_same_model, read_setup
from visualgen.errors import ConfigError, RequestError, ServerError, quote
from visualgen.files import PathLike
from visualgen.guardrail.policy import make_policy
from visualgen.launch import serve
from visualgen.request.service import Service, open_service

DEFAULT_MODEL = "pocket-4step"
# The options of `serve` that set a model up, with their defaults.
SERVE_DEFAULTS = {
    "config": None,
    "device": None,
    "dtype": None,
    "fast": False,
    "emulate": False,
    "guardrails": "on",
    "blocklist": None,
    "guardrail_networks": False,
    "embed_receipt": True,
}


@dataclass(frozen=True)
class PoolSettings:
    model: PathLike | None
    serve_options: dict[str, Any]  # with the keys of SERVE_DEFAULTS
    urls: Sequence[str]
    ray: str | None
    actors: int | None
    api_key: str | None
    timeout: float | None
    patience: float  # seconds for which every worker may be down
    allow_config_change: bool

    def __post_init__(self) -> None:
        check_positive("patience", self.patience)
        if self.timeout is not None:
            check_positive("timeout", self.timeout)
        given = [name for name, value in self.serve_options.items() if value != SERVE_DEFAULTS[name]]
        given += [name for name in ("model", "ray") if getattr(self, name)]
        if self.urls and given:
            raise RequestError(f"a server at a url has its own model and set-up: drop {', '.join(given)}, or the url")
        if self.ray is not None and (not isinstance(self.ray, str) or self.ray in ("", "local")):
            raise RequestError(
                f"ray must be a running cluster's address, such as 'auto' or 'head:6379' (got {quote(self.ray)})"
            )
        if self.actors is not None and (self.ray is None or self.actors < 1):
            raise RequestError(
                f"actors counts those on a Ray cluster: it needs ray, and 1 or more (got {quote(self.actors)})"
            )


@dataclass(frozen=True)
class Pool:
    served: ServedModel
    check: Callable[[BatchRow], list[str] | None]  # gives a row's warnings, or None if it cannot tell
    start: Callable[[], contextlib.AbstractContextManager[Workers]]
    service: Service | None = None  # of the one server that it starts on this machine


def open_pool(settings: PoolSettings) -> Pool:
    """Learn which model will run. A server or actors start only once there is work, and rows are checked before."""
    if settings.urls:
        return running_servers(settings)
    model = settings.model or DEFAULT_MODEL
    options = settings.serve_options
    policy = make_policy(options["guardrails"], options["blocklist"], options["guardrail_networks"])
    flags = {name: options[name] for name in ("emulate", "dtype", "fast")}
    service = open_service(model, options["config"], options["device"], policy, **flags)
    identity = ModelIdentity(name=service.checkpoint.name, fingerprint=service.fingerprint())
    served = ServedModel(identity, read_setup(service.runtime()))
    check = LocalChecker(service).check_row
    if settings.ray:
        return Pool(
            served, check, partial(ray_actors, settings.ray, actor_settings(settings, service), settings.actors)
        )

    @contextlib.contextmanager
    def start() -> Iterator[Workers]:
        as_checked: dict[str, Any] = options | {"config": service.args}  # its file may be edited before a restart
        start_server = partial(serve, model, api_key=settings.api_key, **as_checked)
        with contextlib.closing(ChildEndpoint(start_server, settings.api_key, settings.timeout)) as endpoint:
            yield Servers([endpoint])

    return Pool(served, check, start, service)


def actor_settings(settings: PoolSettings, service: Service) -> ActorSettings:
    """Describe the server for another machine, where a relative path would mean something else."""
    model = settings.model or DEFAULT_MODEL
    if model not in BUNDLED and Path(model).expanduser().is_dir():
        model = absolute(model)
    config = changed_keys(service.args)
    if adapter := service.args.runtime_lora_config:
        config["runtime_lora_config"]["path"] = absolute(adapter.path)
    options: dict[str, Any] = settings.serve_options | {"api_key": settings.api_key}
    options |= {"config": config, "device": service.device}
    if options["blocklist"]:
        options["blocklist"] = absolute(options["blocklist"])
    return ActorSettings(str(model), options, settings.timeout, service.args.parallel_config.ranks)


def absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().absolute())


def running_servers(settings: PoolSettings) -> Pool:
    """Check that the servers run one model in one way. One must answer now, and the rest may join later."""
    endpoints = [Endpoint(url, settings.api_key, settings.timeout) for url in settings.urls]
    answers = {}
    troubles = []
    for endpoint in endpoints:
        try:
            answers[endpoint.url] = endpoint.model()
        except ServerError as error:
            troubles.append(str(error))
    if not answers:
        raise ServerError("; ".join(troubles))
    (first_url, first), *others = answers.items()
    for url, served in others:
        check_same_model(served.identity, url, first.identity, f"{first_url} runs")
        differences = served.setup.differences(first.setup) if served.setup and first.setup else []
        if differences and not settings.allow_config_change:
            raise ConfigError(f"{url} is not set up as {first_url} was: {'; '.join(differences)}. {ADVICE}")
    check = RemoteChecker(first_url, settings.api_key, None).check_row
    return Pool(first, check, lambda: contextlib.nullcontext(Servers(endpoints)))
