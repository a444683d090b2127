"""Draft paths merged into a tree, and its attention mask as bits, in TensorRT-LLM's order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tree:
    tokens: list[int]  # the root, then path 0, then what is new in path 1, and so on
    indices: list[list[int]]  # each path, as places in `tokens`
    offsets: list[int]  # each token's depth
    mask: np.ndarray  # [i, j]: token j is token i or its ancestor


def merge_paths(paths: Sequence[Sequence[int]]) -> Tree:
    """Every path starts with the root. Two paths share a node as long as their whole prefixes agree."""
    nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> place
    indices = []
    for path in paths:
        places = [-1]
        for token in path:
            places.append(nodes.setdefault((places[-1], token), len(nodes)))
        indices.append(places[1:])
    mask = np.eye(len(nodes), dtype=bool)
    for (parent, _), place in nodes.items():
        if parent >= 0:
            mask[place] |= mask[parent]
    return Tree([token for _, token in nodes], indices, (mask.sum(axis=1) - 1).tolist(), mask)


def pack_mask(mask: np.ndarray, words: int) -> np.ndarray:
    """Column j becomes bit j % 32 of word j // 32. The words are int32, so bit 31 makes one negative."""
    padded = np.zeros((len(mask), 32 * words), dtype=bool)
    padded[:, : mask.shape[1]] = mask
    return np.packbits(padded, axis=1, bitorder="little").view("<i4")


def unpack_mask(packed: np.ndarray) -> np.ndarray:
    """The square mask of one request, from its rows."""
    octets = np.ascontiguousarray(packed, dtype="<i4").view(np.uint8)
    return np.unpackbits(octets, axis=1, count=len(packed), bitorder="little").astype(bool)
