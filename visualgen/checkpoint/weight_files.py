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
    path: Path  # of the single file, or of the index
    variant: str | None
    pickled: bool
    sharded: bool

    def files(self) -> list[Path]:
        """Those that hold tensors."""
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
    match = NAME.fullmatch(path.name)
    if not match or SHARD.search(path.name):
        return None
    if (match["stem"] == "diffusion_pytorch_model") == (library == "transformers"):  # the other library's file
        return None
    variant = match["early"] or match["middle"] or match["late"]
    return WeightSet(path, variant, pickled=match["suffix"] == "bin", sharded=bool(match["index"]))


def rank_sets(folder: Path, library: str, elsewhere: Collection[str] = ()) -> list[WeightSet]:
    """The sets that may be loaded, best first. `elsewhere` names the folder's files that are not downloaded yet."""
    names = {path.name for path in folder.glob("*")} | set(elsewhere)
    found = [each for name in sorted(names) if (each := parse_name(folder / name, library))]
    variants = {each.variant for each in found}
    declared = modular_sources(folder.parent).get(folder.name, {}).get("variant")
    if declared and declared in variants:
        wanted = [declared]
    elif variants.intersection(PRECISIONS):
        wanted = list(PRECISIONS)
    elif len(variants) > 1:  # such as ema and non_ema, which are different models
        raise CheckpointError(
            f"{folder} holds only the variants {' and '.join(sorted(map(str, variants)))}, which may be "
            "different models: use a folder that has just the one you want"
        )
    else:
        wanted = list(variants)

    def order(each: WeightSet) -> tuple[int, bool, bool]:
        # Given both a single file and an index, transformers takes the file, and diffusers the index.
        passed_over = each.sharded if library == "transformers" else not each.sharded
        return wanted.index(each.variant), each.pickled, passed_over

    return sorted((each for each in found if each.variant in wanted), key=order)


def choose_set(folder: Path, library: str) -> WeightSet | None:
    """The best set that is all there. Failing that, the best, so that its reader can name what is missing."""
    ranked = rank_sets(folder, library)
    return next((each for each in ranked if each.is_complete()), ranked[0] if ranked else None)
