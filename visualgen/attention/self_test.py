"""Before a kernel makes any clip, it must agree with dense attention on this device and in the model's layout."""

import logging
from typing import NamedTuple

import torch

from visualgen.attention.select import Kernel
from visualgen.errors import ConfigError
from visualgen.kernels.measure import Error, Shape, draw, exact_attention, find_error, most_error

log = logging.getLogger(__name__)

# Neither length fills its last tile, and as in Cosmos3, the keys are the queries and a prompt.
QUERIES, KEYS = 333, 359


class Heads(NamedTuple):
    size: int
    queries: int
    key_values: int


def self_test(kernel: Kernel, heads: Heads, device: str, dtype: torch.dtype) -> Error:
    q, k, v = draw("gaussian", Shape(QUERIES, KEYS, *heads), device, dtype)
    k, v = k.contiguous(), v.contiguous()  # as the model leaves them, when it puts the prompt in front
    where = f"{heads.queries} heads and {heads.key_values} KV heads of size {heads.size}, {dtype} on {device}"
    try:
        with torch.no_grad():
            error = find_error(kernel.run(q, k, v), exact_attention(q, k, v))
    except Exception as cause:  # Triton's compiler has errors of its own
        raise ConfigError(f"the attention kernel {kernel.name} failed its self-test ({where}): {cause}") from cause
    if not error.relative_l1 <= most_error(kernel.how):
        raise ConfigError(
            f"the attention kernel {kernel.name} failed its self-test ({where}): against dense attention it has "
            f"{error}, and the limit is {most_error(kernel.how):.0%}. Remove attention_config to run dense"
        )
    log.info("Self-test of %s against dense attention: %s", kernel.name, error)
    return error
