"""Several layouts, one after another on the same CPU ranks: starting them takes far longer than a pocket request."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from visualgen.errors import GenerationError
from visualgen.guardrail.policy import make_policy
from visualgen.request.params import VisualGenParams
from visualgen.request.receipt import ReceiptJson
from visualgen.request.service import open_service

Case = tuple[Any, dict[str, Any], str, VisualGenParams]  # a model, its config, a prompt and the parameters


class Ran(NamedTuple):
    frames: np.ndarray
    receipt: ReceiptJson
    weights: int  # bytes of Cosmos3's generator on rank 0


def run_on_ranks(ranks: int, cases: Mapping[str, Case]) -> dict[str, Ran]:
    """Start `ranks` CPU processes once, and generate each case on them."""
    from visualgen.engine.torchrun import torchrun

    with tempfile.TemporaryDirectory(prefix="visualgen-") as name:
        file = Path(name, "cases.pickle")
        file.write_bytes(pickle.dumps(dict(cases)))
        with torchrun(ranks, Path(name), __name__, stderr=subprocess.PIPE) as process:
            assert process.stderr
            said = process.stderr.read().decode(errors="replace")  # an interrupt closes stdin, and so ends the ranks
        if process.returncode:
            raise GenerationError(f"a rank failed:\n{said[-6000:]}")
        return {name: Ran(*each) for name, each in pickle.loads(file.read_bytes()).items()}


def run_case(model: Any, config: dict[str, Any], prompt: str, params: VisualGenParams) -> tuple[Any, ...] | None:
    from visualgen.engine.runner import ModelRunner
    from visualgen.parallel.mesh import lay_out

    service = open_service(model, config, "cpu", make_policy("on", None, False))
    runner = ModelRunner(service, warm_up=False, mesh=lay_out(service.args.parallel_config))
    if runner.mesh.rank:
        runner.follow()
        return None
    outputs, receipt = runner.run(service.admit(prompt, params))
    runner.close()
    held = runner.pipeline.transformer.generator.state_dict() if hasattr(runner.pipeline, "transformer") else {}
    return outputs.video.numpy(), receipt.to_json(), sum(each.nbytes for each in held.values())


if __name__ == "__main__":
    import torch.distributed as dist

    from visualgen.engine.rank import exit_with_owner

    threading.Thread(target=exit_with_owner, args=(Path(sys.argv[1]),), daemon=True).start()
    dist.init_process_group("gloo")
    path = Path(sys.argv[1], "cases.pickle")
    results = {name: run_case(*case) for name, case in pickle.loads(path.read_bytes()).items()}
    if os.environ["RANK"] == "0":
        path.write_bytes(pickle.dumps(results))
    dist.destroy_process_group()
