"""`python -m visualgen.pocket STAGE`: train, export and measure the pocket models. Run a stage again to resume it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import typer

from visualgen.checkpoint.locate import BUNDLED
from visualgen.device import choose_device
from visualgen.engine import VisualGen
from visualgen.errors import VisualGenError
from visualgen.pocket import evaluate as measures
from visualgen.pocket.export import export_judge, export_model
from visualgen.pocket.fog import train_fog
from visualgen.pocket.judge import WEIGHTS
from visualgen.pocket.judge_training import train_judge
from visualgen.pocket.loop import Stage
from visualgen.pocket.omni import evaluate as omni_measures
from visualgen.pocket.omni.export import export_omni
from visualgen.pocket.omni.sound import train_sound
from visualgen.pocket.omni.training import RATE, train_omni
from visualgen.pocket.student import train_student
from visualgen.pocket.teacher import train_teacher
from visualgen.pocket.vae import train_vae


class Trainer(NamedTuple):
    train: Callable[[Stage], None]
    steps: int  # about those that the bundled weights had
    help: str


STAGES = {
    "vae": Trainer(train_vae, 5000, "Train the VAE."),
    "teacher": Trainer(train_teacher, 7000, "Train the base model, pocket, on the VAE's latents."),
    "student": Trainer(train_student, 1000, "Distil the teacher into the 4-step model, pocket-4step."),
    "judge": Trainer(train_judge, 1800, "Train the detector that says what a picture shows."),
    "fog": Trainer(train_fog, 300, "Train the example LoRA adapter, which adds fog."),
    "sound": Trainer(train_sound, 1000, "Train pocket-omni's sound decoder."),
}
WORK = Path("outputs/pocket")
Work = Annotated[Path, typer.Option(help="Where the stages keep their state.")]
Steps = Annotated[int, typer.Option(min=1)]
Seed = Annotated[int, typer.Option(min=0)]
Compile = Annotated[bool, typer.Option(help="Compile the transformer's blocks: faster in a long run.")]

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def join_ranks() -> None:
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")


def add_stage(name: str) -> None:
    trainer = STAGES[name]

    @app.command(name, help=trainer.help)
    def command(work: Work = WORK, steps: Steps = trainer.steps, seed: Seed = 0, compile: Compile = False) -> None:
        join_ranks()
        trainer.train(Stage(name, work, steps, seed, compile))


for stage in STAGES:
    add_stage(stage)


@app.command()
def omni(
    work: Work = WORK,
    steps: Steps = 6000,
    seed: Seed = 0,
    compile: Compile = False,
    bfloat16: Annotated[bool, typer.Option(help="Faster on a GPU, and on a CPU that has bfloat16.")] = False,
    device: Literal["cpu", "cuda"] = "cpu",
    batch: Annotated[int, typer.Option(min=2, help="Examples in a lesson. A step has about four times as many.")] = 2,
    clips: Annotated[int, typer.Option(min=40, help="How many to render and learn from.")] = 10_000,
    again: Annotated[bool, typer.Option(help="Start from the bundled pocket-omni, and not the teacher.")] = False,
    lr: Annotated[float, typer.Option(min=0, help="The highest learning rate.")] = RATE,
) -> None:
    """Train pocket-omni in every mode."""
    join_ranks()
    stage = Stage("omni", work, steps, seed, compile, bfloat16, choose_device(device))
    train_omni(stage, batch=batch, clips=clips, again=again, lr=lr)


@app.command()
def export(
    work: Work = WORK, out: Annotated[Path | None, typer.Option(help="Default: replace the bundled weights.")] = None
) -> None:
    """Write the teacher, the student and the judge."""
    for name in ("pocket", "pocket-4step"):
        export_model(work, out / name if out else BUNDLED[name], distilled=name == "pocket-4step")
    export_judge(work, out / WEIGHTS.name if out else WEIGHTS)


@app.command()
def evaluate(count: Annotated[int, typer.Option(min=2, help="Scenes per measure.")] = 200) -> None:
    """Measure the bundled weights, and print the figures as JSON."""
    scenes = measures.unseen_scenes(count)
    report = {"judge": measures.score_judge(scenes), "vae": measures.score_vae(scenes)}
    unguided: dict[str, Any] = {"num_inference_steps": 4, "guidance_scale": 1.0}
    with VisualGen("pocket-4step") as student, VisualGen("pocket") as teacher:
        for name, engine, sampling in (("student", student, {}), ("teacher, 4 unguided steps", teacher, unguided)):
            report[f"{name}: text-to-image"] = measures.score_stills(engine.generate, scenes, **sampling)
            report[f"{name}: image-to-video"] = measures.score_clips(engine.generate, scenes, **sampling)
        report["student: text-to-video"] = measures.score_clips(student.generate, scenes, from_image=False)
    typer.echo(json.dumps(report, indent=2))


@app.command("export-omni")
def export_omni_command(
    work: Work = WORK, out: Annotated[Path | None, typer.Option(help="Default: replace the bundled weights.")] = None
) -> None:
    """Write pocket-omni."""
    export_omni(work, out / "pocket-omni" if out else BUNDLED["pocket-omni"])


@app.command("evaluate-omni")
def evaluate_omni(
    measures: Annotated[list[str] | None, typer.Argument(help=f"Default: {' '.join(omni_measures.MEASURES)}")] = None,
    count: Annotated[int, typer.Option(min=2, help="Scenes per measure.")] = 100,
    first: Annotated[int, typer.Option(min=0, help="The number of the first scene.")] = 0,
    model: Annotated[str, typer.Option(help="pocket-omni, or a folder that export-omni wrote.")] = "pocket-omni",
) -> None:
    """Score pocket-omni's modes against the truth, and print a line of JSON for each."""
    for measure in measures or ():
        if measure not in omni_measures.MEASURES:
            raise typer.BadParameter(f"{measure} is no measure: choose from {', '.join(omni_measures.MEASURES)}")
    with VisualGen(model) as engine:
        for measure in measures or omni_measures.MEASURES:
            figures = omni_measures.score(engine.generate, measure, count, first)
            typer.echo(json.dumps({measure: {name: round(value, 3) for name, value in figures.items()}}))


@app.command()
def pictures(out: Annotated[Path, typer.Option(help="The cookbook's assets.")] = Path("assets")) -> None:
    """Write pocket-omni's contact sheets, and the notebooks' sample clips."""
    from visualgen.pocket.omni.pictures import save_pictures  # it needs PyAV, which a machine for training may lack

    with VisualGen("pocket-omni") as engine:
        save_pictures(engine.generate, out)


if __name__ == "__main__":
    try:
        torch.set_flush_denormal(True)  # arithmetic on denormal gradients is very slow
        app()
    except VisualGenError as error:
        raise SystemExit(f"error: {error}") from None
