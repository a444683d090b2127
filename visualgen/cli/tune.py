"""`visualgen tune`."""

import json
import math
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from visualgen.cli.generate import check_writable, progress_bar, prompt_from
from visualgen.cli.options import MODEL_HELP, Blocklist, Config, Device, Guardrails, NumFrames, Size, parse_size


def as_yaml(keys: dict[str, Any], comment: str) -> bytes:
    import yaml

    plain = json.loads(json.dumps(keys, default=dict))
    lines = textwrap.wrap(comment, 100, initial_indent="# ", subsequent_indent="# ")
    return "\n".join([*lines, yaml.safe_dump(plain, sort_keys=False)]).encode()


def tune(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompts: Annotated[list[str], typer.Option("--prompt", help="Text, or a file that holds it. Repeat it for more.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the config.")],
    min_psnr: Annotated[
        float, typer.Option("--min_psnr", min=0, max=100, help="The budget, in dB against dense, for every run.")
    ] = 30,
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
    from visualgen.config.gpus import find_gpu
    from visualgen.files import write_atomically
    from visualgen.guardrail.policy import make_policy
    from visualgen.request.params import MediaRef, VisualGenParams
    from visualgen.request.prompts import names_a_file
    from visualgen.request.service import open_service
    from visualgen.tune.report import FORMAT, choose, table

    try:
        target = find_gpu(gpu) if gpu else None
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if math.isnan(min_psnr):
        raise typer.BadParameter("--min_psnr must be a number")
    written = [path.expanduser().resolve() for path in (output, report_path) if path]
    read = [path.expanduser().resolve() for path in (config, image, *map(Path, filter(names_a_file, prompts))) if path]
    if len(set(written)) < len(written) or set(written) & set(read):
        raise typer.BadParameter("--output and --report must differ from each other, and from the files that are read")
    for path in written:
        check_writable(path)

    kept = changed_keys(load_config(config))
    if kept.pop("attention_config", None):
        typer.echo(f"note: the attention_config of {config} is left out, as that is what tune chooses", err=True)
    service = open_service(model, kept, device, make_policy(guardrails, blocklist, False))
    params = VisualGenParams(
        **parse_size(size),
        num_frames=num_frames,
        num_inference_steps=steps,
        image_reference=MediaRef(str(image), "path") if image else None,
        extra_params={"output_type": "image" if num_frames == 1 else "video"},
    )
    texts = list(map(prompt_from, prompts))
    plans = [service.admit(text, params.model_copy(update={"seed": seed})) for text in texts for seed in range(seeds)]

    with progress_bar() as bar:
        task = bar.add_task("Measuring", total=None)
        from visualgen.tune.trials import measure_recipes

        trials = measure_recipes(
            service,
            plans,
            target,
            all_recipes,
            lambda n, total: bar.update(task, completed=n, total=total),
        )
    winner, verdict = choose(trials, min_psnr)
    shape = f"{plans[0].width}x{plans[0].height}, {plans[0].num_frames} frame(s)"
    setting = f"{service.checkpoint.name} at {shape}, {len(plans)} run(s) each, on {trials.device}"
    setting += f", for {target.name}" if target else ""
    typer.echo("\n".join([setting, "", *table(trials), "", verdict]))
    for warning in trials.warnings:
        typer.echo(f"warning: {warning}", err=True)

    chosen = {"attention_config": winner.attention_config if winner else {"backend": "VANILLA"}}
    write_atomically(output, as_yaml(kept | chosen, f"From visualgen tune: {setting}. {verdict}"))
    if report_path:
        report = {"format": FORMAT, "setting": setting, "min_psnr": min_psnr, "winner": winner and winner.recipe}
        write_atomically(report_path, json.dumps(report | {"verdict": verdict} | asdict(trials), indent=2).encode())
    typer.echo(
        f"Wrote {output}" + ". To learn if trtllm-serve honours it too, use visualgen check --gpu." * bool(winner)
    )
