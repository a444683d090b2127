"""Sorts files into configs, prompts and images, and checks each."""

from contextlib import suppress
from pathlib import Path

from visualgen.check.configs import at_revision, check_config
from visualgen.check.images import check_image
from visualgen.check.layouts import check_layouts
from visualgen.check.model import check_model
from visualgen.check.prompts import Find, PromptOptions, check_prompt
from visualgen.check.report import Section
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import VisualGenArgs
from visualgen.errors import CheckpointError, ConfigError, RequestError
from visualgen.execution.devices import Gpu
from visualgen.files import parse_json, read_bytes, read_text
from visualgen.guardrail import Guardrail
from visualgen.guardrail.lists import GATED, load_lists
from visualgen.guardrail.nvidia import NvidiaMatcher
from visualgen.request.params import VisualGenParams
from visualgen.request.prompt_files import read_prompt_file
from visualgen.request.prompts import PROMPT_SUFFIXES
from visualgen.request.resolve import resolve
from visualgen.request.warm_up import with_stand_in_image

SUFFIXES = {
    "config": ".yaml .yml",
    "prompt": " ".join(PROMPT_SUFFIXES),
    "image": ".png .jpg .jpeg .webp .tif .tiff .bmp .gif .avif",
}


def kind_of(path: Path) -> str:
    """Raises ValueError for a file that is missing, or of no known kind."""
    if not path.is_file():
        read_bytes(path, 0)  # its error names the cause, and the nearest name
    kind = next((kind for kind, suffixes in SUFFIXES.items() if path.suffix.lower() in suffixes.split()), None)
    if kind is None:
        raise ValueError(
            f"{path}: the suffix must say what it is: " + "; ".join(f"{k} {s}" for k, s in SUFFIXES.items())
        )
    try:
        document = parse_json(read_text(path)) if path.suffix.lower() == ".json" else None
    except ValueError:
        return kind
    keys = document.keys() & VisualGenArgs.model_fields if isinstance(document, dict) else set()
    return "config" if any(key.endswith("_config") for key in keys) else kind


def choose_matcher(blocklist: Path | None, *, nvidia: bool) -> tuple[Find, str]:
    """The matcher, and why it cannot vouch for a prompt in which it finds nothing."""
    if not nvidia:
        return Guardrail(blocklist=blocklist)._find, ""
    matcher = NvidiaMatcher(load_lists(blocklist) if blocklist else None)
    if blocklist:
        return matcher.find, "" if matcher.complete else "custom/ is empty, so NVIDIA's censor uses a list of its own"
    return (
        matcher.find,
        f"whether NVIDIA's lists pass it: two entries are public. Pass your copy as --blocklist. {GATED}",
    )


def largest_shape(prompts: list[Path], flags: VisualGenParams, checkpoint: Checkpoint) -> Shape | None:
    """The largest output that `generate` would make of these files, as a request file can set its own size."""
    shapes = []
    for path in prompts:
        with suppress(RequestError):  # the file's own section reports it
            params = VisualGenParams(**read_prompt_file(path).under(flags.model_dump(exclude_unset=True)))
            shapes.append(resolve("", with_stand_in_image(params, checkpoint), checkpoint).shape)
    return max(shapes, key=lambda shape: shape.width * shape.height * shape.num_frames, default=None)


def plan_ranks(configs: list[Path], checkpoint: Checkpoint, ranks: int, shape: Shape, gpu: Gpu | None) -> list[Section]:
    """The layouts with each config's weights, or if there is no config to go by, with the model's own."""
    sections = []
    for path in configs:
        with suppress(ConfigError, CheckpointError):  # the config's own section reports it
            args = VisualGenArgs.from_yaml(path)
            name = f"{ranks} ranks with {path}"
            sections.append(check_layouts(name, at_revision(checkpoint, args), args, ranks, shape, gpu))
    return sections or [check_layouts(f"{ranks} ranks", checkpoint, VisualGenArgs(), ranks, shape, gpu)]


def check_files(
    kinds: dict[Path, str],
    checkpoint: Checkpoint | None,
    gpu: Gpu | None,
    params: VisualGenParams,
    options: PromptOptions,
    ranks: int | None = None,
) -> list[Section]:
    sections, shape = [], None
    if checkpoint:
        try:
            plan, problem = resolve("", with_stand_in_image(params, checkpoint), checkpoint), None
        except RequestError as error:
            params, problem = VisualGenParams(), error
            plan = resolve("", with_stand_in_image(params, checkpoint), checkpoint)
        configs = [path for path, kind in kinds.items() if kind == "config"]
        prompts = [path for path, kind in kinds.items() if kind == "prompt"]
        shape = largest_shape(prompts, params, checkpoint) or plan.shape
        sections.append(check_model(checkpoint, gpu, shape, has_config=bool(configs)))
        sections[0].notes += plan.warnings
        if problem:
            sections[0].fail(problem)
        if ranks:
            sections += plan_ranks(configs, checkpoint, ranks, shape, gpu)
    for path, kind in kinds.items():
        if kind == "config":
            sections.append(check_config(path, checkpoint, gpu, shape))
        elif kind == "prompt":
            sections.append(check_prompt(path, options, checkpoint, params))
        else:
            sections.append(check_image(path, checkpoint, params))
    return sections
