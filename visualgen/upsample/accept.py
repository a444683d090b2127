"""Which drafts stand. The model picks its own token after every node, and a draft stands if it is that pick.

Every token that is kept is thus the model's own sample, whatever was drafted. TensorRT-LLM's test, u < p / q on the
best of several paths, does not have that property.
"""

import numpy as np
import torch
from torch import Tensor

from visualgen.errors import GenerationError


def pick_tokens(logits: Tensor, inverse_temperatures: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """For each row, the token at which the distribution's running sum passes the draw; if greedy, the likeliest."""
    best, picks = logits.max(dim=-1)
    if not best.isfinite().all():
        raise GenerationError("the language model gave NaN or infinity: its weights may be damaged")
    for row in np.flatnonzero(np.isfinite(inverse_temperatures)):
        running = ((logits[row].double() - best[row]) * inverse_temperatures[row]).exp().cumsum(dim=0)
        picks[row] = torch.searchsorted(running, running[-1] * draws[row], right=True)
    return picks.cpu().numpy()


def best_path(draft_tokens: np.ndarray, draft_indices: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """The nodes of the path with the longest run of right drafts, from the root to the end of that run."""
    right = draft_tokens[:, 1:] == picks[draft_indices[:, :-1]]
    runs = right.cumprod(axis=1).sum(axis=1)
    return draft_indices[runs.argmax(), : runs.max() + 1]
