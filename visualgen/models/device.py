"""Where a model runs."""

import torch

from visualgen.errors import ConfigError


def choose_device(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"the device is cuda, but torch {torch.__version__} finds no GPU")
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")
