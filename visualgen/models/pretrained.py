"""A whole diffusers or transformers model, loaded by its own library."""

import logging
from pathlib import Path
from typing import Any

import torch

from visualgen.checkpoint.weight_files import choose_set
from visualgen.errors import CheckpointError

log = logging.getLogger(__name__)


def load_whole(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    """Load the set of weights that `choose_set` picks into the class `kind`.

    A missing tensor is refused, where both libraries would fill it with noise.
    """
    library, _, _ = kind.__module__.partition(".")
    chosen = choose_set(folder, library)
    if chosen:
        log.info("Reading %s", chosen.path)
    try:
        model, report = kind.from_pretrained(
            folder,
            dtype=dtype,
            variant=chosen.variant if chosen else None,
            use_safetensors=not (chosen and chosen.pickled),  # both read pickles with weights_only
            local_files_only=True,
            output_loading_info=True,
        )
    except Exception as error:  # safetensors and each library have errors of their own
        raise CheckpointError(f"cannot load {folder}: {error}") from None
    missing = report["missing_keys"]
    if missing:
        raise CheckpointError(f"{folder} lacks {len(missing)} tensors, {min(missing)} among them")
    return model.requires_grad_(False)
