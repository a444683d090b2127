"""`visualgen tune`."""

import json
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from visualgen.cli.common import check_writable, progress_bar, request_from, say, warn
from visualgen.cli.options import MODEL_HELP, Blocklist, Config, Device, Dtype, Guardrails, NumFrames, Size, parse_size
from visualgen.cli.prompts import params_for
from visualgen.errors import ConfigError, describe_error, excerpt, printable

if TYPE_CHECKING:
    from visualgen.request.plan import Plan
    from visualgen.request.service import Service
    from visualgen.tune.report import FitReport, RecipeReport
    from visualgen.tune.run import Tuning

FitMethod = Literal["teacache", "skip_softmax"]

# Variants need one rank. A cache would blur each one's own error, and a graph would be captured anew for each.
UNMEASURED_SECTIONS = ("cache_config", "parallel_config", "cuda_graph_config")


def check_files(written: list[Path | None], read: list[Path | None]) -> None:
    """Refuse outputs that cannot be written, or that would overwrite each other or an input."""
    outputs = [path.expanduser().resolve() for path in written if path]
    inputs = {path.expanduser().resolve() for path in read if path}
    if len(set(outputs)) < len(outputs) or inputs.intersection(outputs):
        raise typer.BadParameter("--output and --report must differ from each other, and from the files that are read")
    for path in outputs:
        check_writable(path)


def dense_section(users_keys: dict[str, Any], fit: FitMethod | None) -> dict[str, Any]:
    """Return the section that is being tuned, with its speed-up off. It is the baseline, and stands if nothing wins."""
    if fit == "teacache":
        return {"cache_config": None}
    attention = {"backend": "VANILLA"}
    if fit == "skip_softmax":
        attention |= users_keys.get("attention_config", {})
        attention.pop("sparse_attention_config", None)
    return {"attention_config": attention}


def baseline_keys(users_keys: dict[str, Any], fit: FitMethod | None) -> dict[str, Any]:
    """Make the config that variants are compared with, and print a note on each of the user's keys that it lacks."""
    keys = dict(users_keys)
    for name in UNMEASURED_SECTIONS:
        if keys.pop(name, None):
            is_tuned = name == "cache_config" and fit == "teacache"
            fate = (
                "replaced as a whole" if is_tuned else "left out while timing, but counts in the written config's PSNR"
            )
            typer.echo(f"note: {name} is {fate}", err=True)
    attention = keys.get("attention_config", {})
    if fit is None and attention:
        typer.echo("note: attention_config is replaced as a whole", err=True)
    if fit == "skip_softmax" and attention.get("sparse_attention_config"):
        typer.echo("note: sparse_attention_config is replaced as a whole", err=True)
    return keys | dense_section(users_keys, fit)


def plans_for(prompt: str, flags: dict[str, Any], image: Path | None, seeds: int, service: "Service") -> list["Plan"]:
    """Plan the prompt's request with each seed. The flags win over a request file's settings."""
    from visualgen.request.prompt_files import unused_warning

    request = request_from(prompt)
    if "seed" in request.settings:
        warn(unused_warning(prompt, ["seed"]))
    seeded = params_for(request, flags | {"seed": 0}, image, seeds, service.checkpoint)
    return [service.admit(request.prompt, params) for params in seeded]


def refuse_mixed_shapes(plans: list["Plan"]) -> None:
    """Refuse requests that differ in shape or steps, as the figures hold for one of each."""
    kinds = {
        f"{plan.width}x{plan.height}, {plan.num_frames} frame(s) in {plan.num_inference_steps} steps" for plan in plans
    }
    if len(kinds) > 1:
        raise typer.BadParameter(
            f"the prompt files ask for {' and '.join(sorted(kinds))}: "
            "choose one with --size, --num_frames and --num_inference_steps"
        )


def measure(tuning: "Tuning") -> "RecipeReport | FitReport":
    """Run the stages under one progress bar, which starts again with each."""
    from visualgen.tune.run import run_tuning

    with progress_bar() as bar:
        task = bar.add_task("Loading", total=None)

        def start_stage(title: str) -> Callable[[int, int], None]:
            bar.reset(task, description=title)
            return lambda done, total: bar.update(task, completed=done, total=total)

        return run_tuning(tuning, start_stage)


def as_yaml(keys: dict[str, Any], comment: str) -> bytes:
    from visualgen.tune.written import config_text

    one_line = printable(" ".join(comment.split()))  # an error's or a folder's odd characters must not break the YAML
    lines = textwrap.wrap(one_line, 100, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)
    return "\n".join([*lines, config_text(keys)]).encode()


def tune(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompts: Annotated[list[str], typer.Option("--prompt", help="Text, or a file that holds it. Repeat it for more.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the config.")],
    min_psnr: Annotated[
        float, typer.Option("--min_psnr", min=0, max=100, help="The written config's budget in dB, for every run.")
    ] = 30,
    fit: Annotated[FitMethod | None, typer.Option(help="Calibrate this method, instead of the recipes.")] = None,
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
    dtype: Dtype = None,
    guardrails: Guardrails = "on",
    blocklist: Blocklist = None,
) -> None:
    """Measure attention recipes and weight formats on your prompts, and write the fastest config within a budget."""
    from visualgen.config.args import changed_keys, load_config
    from visualgen.execution.devices import find_gpu
    from visualgen.execution.plan import refuse_incompatible
    from visualgen.execution.rules import refuse_unsupported
    from visualgen.files import write_atomically
    from visualgen.guardrail.policy import make_policy
    from visualgen.request.prompts import names_a_file
    from visualgen.request.service import open_service

    try:
        target = find_gpu(gpu) if gpu else None
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if fit and (gpu or all_recipes):
        raise typer.BadParameter("--gpu and --all_recipes are for choosing a recipe, which --fit does not")
    if math.isnan(min_psnr):
        raise typer.BadParameter("--min_psnr must be a number")
    prompt_files = [Path(prompt) for prompt in prompts if names_a_file(prompt)]
    check_files(written=[output, report_path], read=[config, image, *prompt_files])

    users_keys = changed_keys(load_config(config))
    policy = make_policy(guardrails, blocklist, networks=False)
    service = open_service(model, baseline_keys(users_keys, fit), device, policy, dtype=dtype)
    flags = parse_size(size) | {"num_frames": num_frames, "num_inference_steps": steps}
    plans = [plan for prompt in prompts for plan in plans_for(prompt, flags, image, seeds, service)]
    refuse_mixed_shapes(plans)

    from visualgen.tune.run import Tuning  # only now, as it imports torch
    from visualgen.tune.written import config_text

    dense_keys = users_keys | dense_section(users_keys, fit)
    report = measure(Tuning(service, dense_keys, plans, min_psnr, fit, target, all_recipes))
    written = report.written
    assert written
    passed_over = [f"Passed over {label}: the whole config {outcome}" for label, outcome in written.passed_over.items()]
    say(report.setting, "", *report.table(), "", *passed_over, report.verdict)
    warn(dict.fromkeys([*report.warnings, *written.warnings]))

    tuned_keys = written.config
    try:
        tuned = load_config(tuned_keys)
        refuse_unsupported(tuned, service.device or "cuda")
        refuse_incompatible(tuned, service.checkpoint)
    except ConfigError as error:
        typer.echo(
            f"warning: a server would refuse {excerpt(output)}, so edit it first: {describe_error(error)}", err=True
        )
    write_atomically(output, as_yaml(tuned_keys, f"From visualgen tune: {report.setting}. {report.verdict}"))
    if report_path:
        write_atomically(report_path, json.dumps(report.model_dump(), indent=2).encode())
    if config_text(tuned_keys) == config_text(dense_keys):
        say(f"Wrote {output}")
    else:
        say(f"Wrote {output}. To learn if trtllm-serve honours it too, use visualgen check --gpu.")
