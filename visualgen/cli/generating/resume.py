"""Keeps a long clip's finished chunks beside its output, so that the same command goes on from them."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from visualgen.cli.common import say
from visualgen.files import write_atomically
from visualgen.request.plan import Plan
from visualgen.request.receipt import start_receipt
from visualgen.request.service import Service


def command_key(plan: Plan, service: Service) -> str:
    """Hash all that decides the pixels: the request, its inputs, the weights, how they run, and our version."""
    receipt = start_receipt(plan, service.checkpoint, service.fingerprint())
    request = receipt.model_dump(mode="json", exclude={"id", "created", "warnings", "guardrail"})
    running = [service.args.model_dump(), service.device, service.flags, service.emulate, service.policy.networks]
    return hashlib.sha256(json.dumps([request, running], sort_keys=True, default=str).encode()).hexdigest()[:16]


@contextlib.contextmanager
def kept_chunks(output: Path, plan: Plan, service: Service, *, is_seeded: bool) -> Iterator[tuple[Plan, Path | None]]:
    """Give the plan to run, and the folder for its chunks, which stays if the work is cut short.

    Each command has a folder of its own. Without a seed from the user, the plan gets the one that was drawn first.
    """
    if plan.chunk_count == 1:
        yield plan, None
        return
    all_commands = output.expanduser().with_name(f"{output.name}.chunks")
    folder = all_commands / command_key(plan if is_seeded else replace(plan, seed=0), service)
    seed_file = folder / "seed.txt"
    chunks = folder / "finished"
    if seed_file.exists():
        plan = replace(plan, seed=int(seed_file.read_text()))
        say(f"Going on from the chunks in {folder}", err=True)
    write_atomically(seed_file, str(plan.seed).encode())
    chunks.mkdir(exist_ok=True)

    is_worth_keeping = False
    try:
        yield plan, chunks
    except BaseException:
        is_worth_keeping = any(chunks.iterdir())
        raise
    finally:
        if is_worth_keeping:
            say(f"The finished chunks are in {folder}: run the same command to go on, or delete them", err=True)
        else:
            shutil.rmtree(folder)
            with contextlib.suppress(OSError):  # another command's chunks are still there
                all_commands.rmdir()
