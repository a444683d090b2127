"""`visualgen tune`."""

import json
import math
import textwrap
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from visualgen.cli.common import check_writable, progress_bar, request_from, warn
from visualgen.cli.options import MODEL_HELP, Blocklist, Config, Device, Guardrails, NumFrames, Size, parse_size

if TYPE_CHECKING:
    from visualgen.request.plan import Plan
    from visualgen.request.service import Service


def plans_for(prompt: str, flags: dict[str, Any], image: Path | None, seeds: int, service: "Service") -> list["Plan"]:
    """One for each seed. The flags win over a request file's settings."""
    from visualgen.request.params import MediaRef, VisualGenParams
    from visualgen.request.prompt_files import unused_warning

    request = request_from(prompt)
    if "seed" in request.settings:
        warn(unused_warning(prompt, ["seed"]))
    fields = request.under(flags)
    if flags["num_frames"] is None and request.output_type:
        output_type = request.output_type
    elif "num_frames" in fields:
        output_type = "image" if fields["num_frames"] == 1 else "video"
    else:
        output_type = "image" if service.checkpoint.tasks == ("text-to-image",) else "video"
    fields["extra_params"] = fields.get("extra_params", {}) | {"output_type": output_type}
    if image := request.first_frame(image):
        fields["image_reference"] = MediaRef(str(image), "path")
    return [service.admit(request.prompt, VisualGenParams(**fields | {"seed": seed})) for seed in range(seeds)]


def describe_shape(plans: list["Plan"]) -> str:
    """Raises BadParameter unless all have one shape and step count, which the figures are reported for."""
    shapes = [f"{plan.width}x{plan.height}, {plan.num_frames} frame(s)" for plan in plans]
    kinds = {f"{shape} in {plan.num_inference_steps} steps" for shape, plan in zip(shapes, plans, strict=True)}
    if len(kinds) > 1:
        raise typer.BadParameter(
            f"the prompt files ask for {' and '.join(sorted(kinds))}: "
            "choose one with --size, --num_frames and --num_inference_steps"
        )
    return shapes[0]


def as_yaml(keys: dict[str, Any], comment: str) -> bytes:
    import yaml

    plain = json.loads(json.dumps(keys, default=dict))
    lines = textwrap.wrap(comment, 100, initial_indent="# ", subsequent_indent="# ")
    return "\n".join([*lines, yaml.safe_dump(plain, sort_keys=False)]).encode()


def measured_keys(kept: dict[str, Any], fit: str | None) -> dict[str, Any]:
    """The config to measure with: one rank, every call computed, and without the part that is being chosen."""
    keys = dict(kept)
    for name in ("cache_config", "parallel_config", "cuda_graph_config", *["attention_config"] * (not fit)):
        if keys.pop(name, None):
            fate = "is replaced as a whole" if name == "attention_config" else "is left out while measuring"
            typer.echo(f"note: {name} {fate}", err=True)
    if fit == "skip_softmax":
        attention = {"backend": "TRTLLM"} | keys.get("attention_config", {})
        backend = "TRTLLM" if attention["backend"] == "VANILLA" else attention["backend"]
        dense = {"algorithm": "skip_softmax", "threshold_scale_factor": 0}  # selects a kernel that can skip
        keys["attention_config"] = attention | {"backend": backend, "sparse_attention_config": dense}
    return keys


def tune(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompts: Annotated[list[str], typer.Option("--prompt", help="Text, or a file that holds it. Repeat it for more.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the config.")],
    min_psnr: Annotated[
        float, typer.Option("--min_psnr", min=0, max=100, help="The budget, in dB against dense, for every run.")
    ] = 30,
    fit: Annotated[
        Literal["teacache", "skip_softmax"] | None, typer.Option(help="Calibrate this method, instead of the recipes.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="Tune for this GPU. If it is not here: quality only.")] = None,
    all_recipes: Annotated[
        bool, typer.Option("--all_recipes", help="Also emulate the recipes that have no kernel there.")
    ] = False,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Seeds for each prompt, from 0.")] = 4,
    image: Annotated[Path | None, typer.Option(help="The clips' first frame.")] = None,
    size: Size = None,
    num_frames: NumFrames = None,
    steps: Annotated[int | None, typer.Option("--num_inference_steps", min=1)] = None,
    report_path: Annotated[Path | None, typer.Option("--report", help="Also write every figure here, as JSON.")] = None,
    config: Config = None,
    device: Device = None,
    guardrails: Guardrails = "on",
    blocklist: Blocklist = None,
) -> None:
    """Measure each attention recipe on your prompts, and write the fastest config within a quality budget."""
    from visualgen.config.args import changed_keys, load_config
    from visualgen.errors import ConfigError
    from visualgen.execution.devices import find_gpu
    from visualgen.execution.rules import refuse_unsupported
    from visualgen.files import write_atomically
    from visualgen.guardrail.policy import make_policy
    from visualgen.request.prompts import names_a_file
    from visualgen.request.service import open_service
    from visualgen.tune.report import FORMAT

    try:
        target = find_gpu(gpu) if gpu else None
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if fit and (gpu or all_recipes):
        raise typer.BadParameter("--gpu and --all_recipes are for choosing a recipe, which --fit does not")
    if math.isnan(min_psnr):
        raise typer.BadParameter("--min_psnr must be a number")
    written = [path.expanduser().resolve() for path in (output, report_path) if path]
    read = [path.expanduser().resolve() for path in (config, image, *map(Path, filter(names_a_file, prompts))) if path]
    if len(set(written)) < len(written) or set(written) & set(read):
        raise typer.BadParameter("--output and --report must differ from each other, and from the files that are read")
    for path in written:
        check_writable(path)

    kept = changed_keys(load_config(config))
    service = open_service(model, measured_keys(kept, fit), device, make_policy(guardrails, blocklist, False))
    flags = parse_size(size) | {"num_frames": num_frames, "num_inference_steps": steps}
    plans = [plan for prompt in prompts for plan in plans_for(prompt, flags, image, seeds, service)]

    setting = f"{service.checkpoint.name} at {describe_shape(plans)}, {len(plans)} run(s) each"
    with progress_bar() as bar:
        task = bar.add_task("Measuring", total=None)
        from visualgen.tune.outcome import choose_recipe, fit_method

        if fit:
            outcome = fit_method(service, plans, min_psnr, fit)
        else:
            show = partial(bar.update, task)
            outcome = choose_recipe(
                service, plans, min_psnr, target, all_recipes, lambda n, of: show(completed=n, total=of)
            )
    setting += f", on {outcome.report['device']}" + (f", for {target.name}" if target else "")
    typer.echo("\n".join([setting, "", *outcome.table, "", outcome.verdict]))
    for warning in outcome.report["warnings"]:
        typer.echo(f"warning: {warning}", err=True)

    try:
        refuse_unsupported(load_config(kept | outcome.keys), service.device or "cuda")
    except ConfigError as error:
        typer.echo(f"warning: the winner conflicts with your other keys, so edit {output} first: {error}", err=True)
    write_atomically(output, as_yaml(kept | outcome.keys, f"From visualgen tune: {setting}. {outcome.verdict}"))
    if report_path:
        report = {"format": FORMAT, "setting": setting, "min_psnr": min_psnr, "verdict": outcome.verdict}
        write_atomically(report_path, json.dumps(report | outcome.report, indent=2).encode())
    hint = ". To learn if trtllm-serve honours it too, use visualgen check --gpu."
    typer.echo(f"Wrote {output}" + hint * bool(outcome.report["winner"]))
