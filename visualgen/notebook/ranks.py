"""Several layouts, one after another on the same CPU ranks: starting them takes far longer than a pocket request."""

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

CASES = "cases.pickle"
RESULTS = "results.pickle"
Case = tuple[Any, dict[str, Any], str, VisualGenParams]  # a model, its config, a prompt and the parameters


class CaseResult(NamedTuple):
    frames: np.ndarray
    receipt: ReceiptJson
    weights: int  # bytes of Cosmos3's generator on rank 0
    audio: np.ndarray | None
    action: np.ndarray | None


def run_on_ranks(ranks: int, cases: Mapping[str, Case]) -> dict[str, CaseResult]:
    """Start `ranks` CPU processes once, and generate each case on them."""
    from visualgen.engine.torchrun import torchrun

    with tempfile.TemporaryDirectory(prefix="visualgen-") as name:
        folder = Path(name)
        (folder / CASES).write_bytes(pickle.dumps(dict(cases)))
        with torchrun(ranks, folder, __name__, stderr=subprocess.PIPE) as process:
            assert process.stderr
            log = process.stderr.read().decode(errors="replace")  # an interrupt closes stdin, and so ends the ranks
        if process.returncode:
            raise GenerationError(f"a rank failed:\n{log[-6000:]}")
        results = pickle.loads((folder / RESULTS).read_bytes())
    return {name: CaseResult(**fields) for name, fields in results.items()}


def run_case(model: Any, config: dict[str, Any], prompt: str, params: VisualGenParams) -> dict[str, Any] | None:
    """Load and run one case on this rank. Rank 0 returns a `CaseResult`'s fields, as here the class is __main__'s."""
    from visualgen.engine.output import as_array
    from visualgen.engine.runner import ModelRunner
    from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline
    from visualgen.parallel.mesh import lay_out

    service = open_service(model, config, "cpu", make_policy("on", None, False))
    runner = ModelRunner(service, warm_up=False, mesh=lay_out(service.args.parallel_config))
    if runner.mesh.rank > 0:
        runner.follow()
        return None
    outputs, receipt = runner.run(service.admit(prompt, params))
    runner.close()
    weights = 0
    if isinstance(runner.pipeline, Cosmos3Pipeline):
        weights = sum(tensor.nbytes for tensor in runner.pipeline.transformer.generator.state_dict().values())
    return {
        "frames": outputs.video.numpy(),
        "receipt": receipt.to_json(),
        "weights": weights,
        "audio": as_array(outputs.audio),
        "action": as_array(outputs.action),
    }


def run_rank(folder: Path) -> None:
    """Take part in every case in the folder, and on rank 0 leave the results there."""
    import torch.distributed as dist

    from visualgen.engine.rank import exit_with_owner

    threading.Thread(target=exit_with_owner, args=(folder,), daemon=True).start()
    dist.init_process_group("gloo")
    cases = pickle.loads((folder / CASES).read_bytes())
    results = {name: run_case(*case) for name, case in cases.items()}
    if dist.get_rank() == 0:
        (folder / RESULTS).write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
