"""Fast image and video generation: an engine, a server and its client. Importing this loads no torch."""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# The public names. Type checkers and editors follow these imports. At run time, __getattr__ makes each on first use.
if TYPE_CHECKING:
    from visualgen import scorers as scorers
    from visualgen.checkpoint.locate import checkpoint_path as checkpoint_path
    from visualgen.client import Client as Client
    from visualgen.config import VisualGenArgs as VisualGenArgs
    from visualgen.dataset.api import batch as batch
    from visualgen.dataset.grid import grid as grid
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


def _find_exports(file: str) -> dict[str, str]:
    """Map each name that a source file exports, as `from module import name as name`, to that module."""
    homes = {}
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                if alias.asname == alias.name:
                    homes[alias.name] = node.module
    return homes


_HOMES = _find_exports(__file__)
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("attention", "config", "kernels", "scorers"):
        return importlib.import_module(f"visualgen.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'visualgen' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
