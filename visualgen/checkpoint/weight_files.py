"""Which of a component's files hold the weights to load. docs/reference/models.md states the rule.

diffusers and transformers save a component as one file or as shards with an index, in safetensors or as pickles
(.bin), and plain or under the name of a variant, such as fp16. One folder can hold several such sets.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from visualgen.checkpoint.index import modular_sources, read_large_json
from visualgen.errors import CheckpointError

# Variants that differ from the plain weights only in precision, from the most wanted to the least.
PRECISIONS = (None, "fp32", "bf16", "fp16")
# A variant's name stands before the suffix of a single file. In an index, it has stood in three places over time.
NAME = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)(\.(?P<early>[^.]+))?\.(?P<suffix>safetensors|bin)"
    r"(?P<index>(\.(?P<middle>[^.]+))?\.index(\.(?P<late>[^.]+))?\.json)?"
)
SHARD = re.compile(r"-\d+-of-\d+")


@dataclass(frozen=True)
class WeightSet:
    """One saved copy of a component's weights."""

    path: Path  # of the single file, or of the index
    variant: str | None
    pickled: bool
    sharded: bool

    def files(self) -> list[Path]:
        """List the files that hold tensors: the single file, or the shards that the index names."""
        if not self.sharded:
            return [self.path]
        weight_map = read_large_json(self.path).get("weight_map")
        names = list(weight_map.values()) if isinstance(weight_map, dict) else []
        if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
            raise CheckpointError(f"{self.path} must have a weight_map that names files in its own folder")
        return [self.path.with_name(name) for name in sorted(set(names))]

    def is_complete(self) -> bool:
        return self.path.is_file() and all(path.is_file() for path in self.files())


def parse_name(path: Path, library: str) -> WeightSet | None:
    """Return the set that a single file or an index stands for, or None for a shard or any other file."""
    match = NAME.fullmatch(path.name)
    if not match or SHARD.search(path.name):
        return None
    saved_by_transformers = match["stem"] != "diffusion_pytorch_model"
    if saved_by_transformers != (library == "transformers"):
        return None
    variant = match["early"] or match["middle"] or match["late"]
    return WeightSet(path, variant, pickled=match["suffix"] == "bin", sharded=bool(match["index"]))


def wanted_variants(folder: Path, present: set[str | None]) -> list[str | None]:
    """List the variants that may be loaded, best first. None stands for the plain weights."""
    declared = modular_sources(folder.parent).get(folder.name, {}).get("variant")
    if declared and declared in present:
        return [declared]
    if present.intersection(PRECISIONS):
        return list(PRECISIONS)
    if len(present) > 1:  # such as ema and non_ema, which are different models
        raise CheckpointError(
            f"{folder} holds only the variants {' and '.join(sorted(map(str, present)))}, which may be "
            "different models: use a folder that has just the one you want"
        )
    return list(present)


def rank_sets(folder: Path, library: str, elsewhere: Collection[str] = ()) -> list[WeightSet]:
    """List the sets that may be loaded, best first. `elsewhere` names the folder's files that are not downloaded."""
    names = {path.name for path in folder.glob("*")} | set(elsewhere)
    found = []
    for name in sorted(names):
        if weights := parse_name(folder / name, library):
            found.append(weights)
    wanted = wanted_variants(folder, {weights.variant for weights in found})

    def order(weights: WeightSet) -> tuple[int, bool, bool]:
        # Given both a single file and an index, transformers takes the file, and diffusers the index.
        passed_over = weights.sharded if library == "transformers" else not weights.sharded
        return wanted.index(weights.variant), weights.pickled, passed_over

    return sorted((weights for weights in found if weights.variant in wanted), key=order)


def choose_set(folder: Path, library: str) -> WeightSet | None:
    """Choose the best complete set. Failing that, choose the best, so that its reader can name what is missing."""
    ranked = rank_sets(folder, library)
    for weights in ranked:
        if weights.is_complete():
            return weights
    return ranked[0] if ranked else None
