"""Sorts files into configs, prompts and images, and checks the model and then each of them."""

from contextlib import suppress
from pathlib import Path

from visualgen.check.configs import NO_FLAGS, RunFlags, at_revision, check_config, check_model
from visualgen.check.inputs import PromptOptions, check_image, check_prompt
from visualgen.check.layouts import check_layouts
from visualgen.check.report import CheckResult
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import VisualGenArgs
from visualgen.errors import CheckpointError, ConfigError, RequestError
from visualgen.execution.devices import Gpu
from visualgen.files import parse_json, read_bytes, read_text
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.prompt_files import read_prompt_file
from visualgen.request.prompts import PROMPT_SUFFIXES
from visualgen.request.resolve import resolve
from visualgen.request.warm_up import with_stand_in_image

SUFFIXES = {
    "config": (".yaml", ".yml"),
    "prompt": PROMPT_SUFFIXES,
    "image": (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
}


def holds_config(path: Path) -> bool:
    """Say whether a JSON file has one of a config's sections."""
    try:
        document = parse_json(read_text(path))
    except ValueError:  # it is checked as a prompt, which reports this
        return False
    if not isinstance(document, dict):
        return False
    return any(key.endswith("_config") and key in VisualGenArgs.model_fields for key in document)


def kind_of(path: Path) -> str:
    """Tell a config, a prompt and an image apart. Raises ValueError for a file that is missing, or none of them."""
    if not path.is_file():
        read_bytes(path, 0)  # its error names the cause, and the nearest name
    suffix = path.suffix.lower()
    if suffix == ".json" and holds_config(path):
        return "config"
    for kind, suffixes in SUFFIXES.items():
        if suffix in suffixes:
            return kind
    choices = "; ".join(f"{kind} {' '.join(suffixes)}" for kind, suffixes in SUFFIXES.items())
    raise ValueError(f"{path}: the suffix must say what it is: {choices}")


def resolve_settings(params: VisualGenParams, checkpoint: Checkpoint) -> Plan:
    return resolve("", with_stand_in_image(params, checkpoint), checkpoint)


def largest_shape(prompts: list[Path], flags: VisualGenParams, checkpoint: Checkpoint) -> Shape | None:
    """Find the largest output that `generate` would make of these files, as a request file can set its own size."""
    shapes = []
    for path in prompts:
        with suppress(RequestError):  # the file's own result reports it
            params = VisualGenParams(**read_prompt_file(path).under(flags.model_dump(exclude_unset=True)))
            shapes.append(resolve_settings(params, checkpoint).shape)
    return max(shapes, key=lambda shape: shape.width * shape.height * shape.num_frames, default=None)


def check_ranks(
    configs: list[Path], checkpoint: Checkpoint, ranks: int, shape: Shape, gpu: Gpu | None, dtype: str | None
) -> list[CheckResult]:
    """List the layouts under each config, or if none can run, under the defaults."""
    results = []
    for path in configs:
        with suppress(ConfigError, CheckpointError):  # the config's own result reports it
            args = VisualGenArgs.from_yaml(path)
            name = f"{ranks} ranks with {path}"
            results.append(check_layouts(name, at_revision(checkpoint, args), args, ranks, shape, gpu, dtype))
    return results or [check_layouts(f"{ranks} ranks", checkpoint, VisualGenArgs(), ranks, shape, gpu, dtype)]


def check_files(
    kinds: dict[Path, str],
    checkpoint: Checkpoint | None,
    gpu: Gpu | None,
    params: VisualGenParams,
    options: PromptOptions,
    ranks: int | None = None,
    flags: RunFlags = NO_FLAGS,
) -> list[CheckResult]:
    """Check the model, its layouts and then each file. `params` hold the size that the flags ask for."""
    results = []
    shape = None
    if checkpoint:
        size_problem = None
        try:
            plan = resolve_settings(params, checkpoint)
        except RequestError as error:  # the rest is checked at the model's default size
            size_problem = error
            params = VisualGenParams()
            plan = resolve_settings(params, checkpoint)
        configs = [path for path, kind in kinds.items() if kind == "config"]
        prompts = [path for path, kind in kinds.items() if kind == "prompt"]
        shape = largest_shape(prompts, params, checkpoint) or plan.shape

        model = check_model(checkpoint, gpu, shape, has_config=bool(configs), flags=flags)
        model.notes += plan.warnings
        if size_problem:
            model.fail(size_problem)
        results.append(model)
        if ranks:
            results += check_ranks(configs, checkpoint, ranks, shape, gpu, flags.dtype)

    for path, kind in kinds.items():
        if kind == "config":
            results.append(check_config(path, checkpoint, gpu, shape, flags))
        elif kind == "prompt":
            results.append(check_prompt(path, options, checkpoint, params))
        else:
            results.append(check_image(path, checkpoint, params))
    return results
