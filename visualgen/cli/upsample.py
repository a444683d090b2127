"""`visualgen upsample`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.progress import MofNCompleteColumn

from visualgen.cli.common import check_writable, progress_bar, prompt_from, say
from visualgen.cli.options import Blocklist

TEXT_HELP = 'What to show or, with --from, what to change: "at night", or "night instead of sunset". Or a .txt file.'


def upsample(
    text: Annotated[str, typer.Argument(help=TEXT_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The prompt: a .json file.")],
    source: Annotated[Path | None, typer.Option("--from", help="Revise this JSON prompt.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A causal language model: a folder or a Hub id. Default: SmolLM2, 1.7B.")
    ] = None,
    layout: Annotated[Literal["image", "video"] | None, typer.Option(help="Default: video.")] = None,
    seconds: Annotated[int | None, typer.Option(help="The clip's length, for its timeline. Default: 7.")] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest words.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="With a temperature. Default: 0.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. Default: cuda if there is one.")] = None,
    blocklist: Blocklist = None,
) -> None:
    """Write a full Cosmos3 prompt from one sentence, or a variant of a prompt."""
    from visualgen.files import write_atomically
    from visualgen.upsample.api import DEFAULT_MODEL, Upsampler

    output = output.expanduser()
    if output.suffix.lower() != ".json":
        raise typer.BadParameter(f"the output must end in .json (got {output.name!r})")
    if source and source.expanduser().resolve() == output.resolve():
        raise typer.BadParameter("the output would replace the prompt that it revises: choose another file")
    check_writable(output)
    upsampler = Upsampler(DEFAULT_MODEL if model is None else model, device=device, blocklist=blocklist)
    bar = progress_bar(MofNCompleteColumn())
    task = bar.add_task("Writing leaves")  # the prompt's pieces of prose
    with ExitStack() as stack:

        def show_progress(done: int, total: int) -> None:
            if not bar.live.is_started:  # any sooner, it would hide the bars of the download and the loading
                stack.enter_context(bar)
            bar.update(task, completed=done, total=total)

        prompt = upsampler.write(
            prompt_from(text),
            source=source,
            layout=layout,
            seconds=seconds,
            temperature=temperature,
            seed=seed,
            on_progress=show_progress,
        )
    prompt_json = json.dumps(prompt, indent=2, ensure_ascii=False)
    write_atomically(output, f"{prompt_json}\n".encode())
    say(f"Wrote {output}")
