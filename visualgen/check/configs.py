"""Checks a config: for our server, or with a GPU named, for trtllm-serve."""

import shlex
from pathlib import Path

from visualgen.check import upstream
from visualgen.check.fit import check_memory
from visualgen.check.report import Section
from visualgen.checkpoint.families.cosmos3 import DEFAULTS
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint, open_checkpoint
from visualgen.config import VisualGenArgs
from visualgen.errors import CheckpointError, ConfigError
from visualgen.execution.devices import Gpu
from visualgen.execution.plan import refuse_incompatible
from visualgen.execution.rules import idle_keys, idle_model_keys, refuse_unsupported
from visualgen.files import MAX_TEXT_BYTES, find_encoding, parse_yaml, read_bytes, read_text
from visualgen.request.warm_up import plan_warm_up


def check_upstream(section: Section, path: Path, args: VisualGenArgs, checkpoint: Checkpoint | None, gpu: Gpu) -> None:
    if not checkpoint:
        section.notes.append("without --model, a base Cosmos3 with 8 KV heads of size 128 is assumed")
    transformer = DEFAULTS | (checkpoint.files.transformer if checkpoint else {})
    verdicts = list(upstream.judge_config(args, gpu, transformer, bool(checkpoint and checkpoint.distilled)))
    for key, value in (parse_yaml(read_text(path)) or {}).items():
        if value is None and key not in ("revision", "quant_config", "cache_config", "runtime_lora_config"):
            verdicts.append(upstream.Verdict(key, upstream.REFUSED, "the section is empty; remove the line"))
    if find_encoding(read_bytes(path, MAX_TEXT_BYTES))[1] != "utf-8":
        verdicts.append(upstream.Verdict("the file", upstream.UNKNOWN, "trtllm-serve may read only UTF-8"))
    for verdict in verdicts:
        if verdict.outcome == upstream.EFFECTIVE:
            section.notes.append(str(verdict))
        elif verdict.outcome == upstream.UNKNOWN:
            section.unknown.append(f"{verdict.key}: {verdict.reason}")
        else:
            section.fail(verdict, key=verdict.key, outcome=verdict.outcome)
    outcomes = {verdict.outcome for verdict in verdicts} | {upstream.EFFECTIVE}
    ranked = (upstream.REFUSED, upstream.NEVER, upstream.IDLE, upstream.UNKNOWN, upstream.EFFECTIVE)
    section.facts["trtllm-serve"] = f"{next(outcome for outcome in ranked if outcome in outcomes)} on {gpu.name}"
    if outcomes == {upstream.EFFECTIVE}:
        location = checkpoint and checkpoint.location
        model = (location.name if location.commit else str(location.folder)) if location else "MODEL"
        section.facts["command"] = shlex.join(["trtllm-serve", model, "--visual_gen_args", str(path.absolute())])


def at_revision(checkpoint: Checkpoint, args: VisualGenArgs) -> Checkpoint:
    """The model as this config would load it."""
    if args.revision and checkpoint.location.commit:
        return open_checkpoint(checkpoint.name, args.revision)
    return checkpoint


def check_config(path: Path, checkpoint: Checkpoint | None, gpu: Gpu | None, shape: Shape | None) -> Section:
    section = Section(str(path), "config")
    try:
        args = VisualGenArgs.from_yaml(path)
        if checkpoint:
            checkpoint = at_revision(checkpoint, args)
    except (ConfigError, CheckpointError) as error:
        section.fail(str(error).removeprefix(f"{path}: "))
        return section
    device = "cuda" if gpu else "cpu"
    try:
        refuse_unsupported(args, device)
        section.notes += (f"visualgen on {device}: {note}" for note in idle_keys(args, device))
        if checkpoint and shape:
            section.notes += idle_model_keys(args, checkpoint)
            refuse_incompatible(args, checkpoint)
            for problem in plan_warm_up(args, checkpoint)[1]:
                section.fail(f"compilation_config: cannot warm up {problem}")
            if gpu:
                check_memory(section, checkpoint, args, shape, gpu)
    except (ConfigError, CheckpointError) as error:
        for line in str(error).splitlines():  # with a GPU named, the question is about trtllm-serve
            (section.notes.append if gpu and gpu.sm else section.fail)(f"visualgen refuses {line}")
    if gpu and not gpu.sm:
        section.notes.append("what trtllm-serve does with it depends on the GPU: name one with --gpu")
    elif gpu and checkpoint and not checkpoint.is_cosmos3:
        section.unknown.append(f"what trtllm-serve does with it on {checkpoint.family.name}: only Cosmos3 is predicted")
    elif gpu:
        check_upstream(section, path, args, checkpoint, gpu)
    return section
