"""Whether a failure ends the worker depends on the device, and not on the error's text.

Run as a module, this is `visualgen` with the real engine, whose failures each prompt chooses.
"""

import json

import pytest

from tests.helpers import QUICK
from tests.server.stub import Process

pytestmark = pytest.mark.slow

HARMLESS = "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmul`"


def load_faulty(service):
    from torch.utils._python_dispatch import TorchDispatchMode

    from visualgen.guardrail.policy import failed
    from visualgen.server.worker import load_runner

    class BrokenDevice(TorchDispatchMode):
        """As after an illegal address on a GPU, every operation fails."""

        def __torch_dispatch__(self, *arguments, **options):
            raise RuntimeError("an illegal memory access was encountered")

    def fail(prompt):
        if "harmless" in prompt:
            raise RuntimeError(HARMLESS)
        if "fatal" in prompt:
            BrokenDevice().__enter__()
            raise RuntimeError("a kernel failed")

    class Networks:
        def check_text(self, plan):
            try:
                if "guardrail" in plan.prompt:
                    fail(plan.prompt)
            except RuntimeError as error:
                raise failed("text-model", error) from None
            return {"stage": "text-model"}

        def blur_faces(self, frames):
            return frames, {"stage": "face-blur", "altered": []}

    runner = load_runner(service)
    generate = runner.pipeline.generate

    def generate_or_fail(request):
        fail(request.plan.prompt)
        return generate(request)

    runner.pipeline.generate = generate_or_fail
    runner.networks = Networks()
    return runner


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "quick.yaml").write_text(json.dumps(QUICK))
    with Process(folder / "storage", "--visual_gen_args", folder / "quick.yaml", module=__name__) as server:
        yield server


@pytest.mark.parametrize(
    ("prompt", "message", "new_workers"),
    [
        ("harmless", HARMLESS, 0),
        ("harmless in the guardrail", HARMLESS, 0),
        ("fatal", "a kernel failed", 1),
        ("fatal in the guardrail", "a kernel failed", 1),
    ],
)
def test_only_a_broken_device_ends_the_worker(server, prompt, message, new_workers):
    before = server.get("/metrics").json()["workers_started_total"]
    reply = server.post("/v1/images/generations", prompt=prompt)
    assert reply.status_code == 500
    assert message in reply.json()["message"]
    assert server.post("/v1/images/generations").status_code == 200
    assert server.get("/metrics").json()["workers_started_total"] == before + new_workers


if __name__ == "__main__":
    from visualgen.cli import main
    from visualgen.server.run import run_server

    run_server.__kwdefaults__["load"] = load_faulty
    main()
