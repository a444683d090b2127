"""Fast image and video generation: an engine, a server and its client. Importing this loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from visualgen.checkpoint.locate import checkpoint_path as checkpoint_path
    from visualgen.client import Client as Client
    from visualgen.config import VisualGenArgs as VisualGenArgs
    from visualgen.engine import VisualGen as VisualGen
    from visualgen.errors import CheckpointError as CheckpointError
    from visualgen.errors import ConfigError as ConfigError
    from visualgen.errors import GenerationError as GenerationError
    from visualgen.errors import GuardrailError as GuardrailError
    from visualgen.errors import RequestError as RequestError
    from visualgen.errors import ServerError as ServerError
    from visualgen.errors import VisualGenError as VisualGenError
    from visualgen.guardrail import Guardrail as Guardrail
    from visualgen.launch import serve as serve
    from visualgen.request.params import MediaRef as MediaRef
    from visualgen.request.params import VisualGenParams as VisualGenParams
    from visualgen.upsample.api import Upsampler as Upsampler

_HOMES = {
    "checkpoint_path": "checkpoint.locate",
    "Client": "client",
    "VisualGenArgs": "config",
    "VisualGen": "engine",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "GenerationError": "errors",
    "GuardrailError": "errors",
    "RequestError": "errors",
    "ServerError": "errors",
    "VisualGenError": "errors",
    "Guardrail": "guardrail",
    "serve": "launch",
    "MediaRef": "request.params",
    "VisualGenParams": "request.params",
    "Upsampler": "upsample.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("attention", "config", "kernels"):
        return importlib.import_module(f"visualgen.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'visualgen' has no attribute {name!r}")
    return getattr(importlib.import_module(f"visualgen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
