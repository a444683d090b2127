import subprocess
import sys

import pytest
import torch

from visualgen.kernels import __main__ as command
from visualgen.kernels.arithmetic import SAMPLES
from visualgen.kernels.reference import emulated_attention

QUICK = ["--device", "cpu", "--tokens", "200", "--head_size", "64", "--rounds", "1"]


def test_it_checks_and_times_with_nothing_but_torch():
    run = [sys.executable, "-X", "importtime", "-m", "visualgen.kernels", *QUICK]
    result = subprocess.run(run, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "1.00x sdpa" in result.stdout and "WRONG" not in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"pydantic", "diffusers", "transformers", "typer", "yaml", "PIL", "einops"}


def test_a_wrong_kernel_fails_it(monkeypatch, capsys):
    monkeypatch.setattr(command, "int8_attention", lambda q, k, v: command.dense_attention(q, k, v.roll(1, 2)))
    assert command.main(QUICK) == 1 and "WRONG" in capsys.readouterr().out


def test_with_several_threads_it_also_times_one(capsys):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert command.main(QUICK) == 0 and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert "x itself on one thread" in capsys.readouterr().out


@pytest.mark.parametrize(("arguments", "message"), [(["--tokens", "0"], "invalid"), (["--device", "cuda"], "no GPU")])
def test_bad_arguments_are_refused(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_a_gpus_kernel_is_also_held_to_the_reference_with_a_mask():
    def ignores_masks(q, k, v, **options):
        return emulated_attention(q, k, v, SAMPLES[0])

    kernel = command.OwnKernel("careless", ignores_masks, SAMPLES[0])
    plain, masked = command.distances_from_reference(kernel, 32, "cpu", torch.float32)
    assert plain == 0 and masked > 0.5


@pytest.mark.parametrize(("sm", "names"), [(80, ["int8-fp16"]), (90, ["int8-fp8", "fp8-fp8", "bf16-fp8"])])
def test_a_gpu_gets_the_kernels_that_it_can_run(monkeypatch, sm, names):
    pytest.importorskip("triton", reason="`make test-slow` installs it")
    monkeypatch.setattr(command, "sm_of", lambda device: sm)
    assert [kernel.name for kernel in command.find_kernels("cuda")] == [f"triton-{name}" for name in names]
