import subprocess
import sys

from visualgen.kernels import __main__ as command

QUICK = ["--device", "cpu", "--tokens", "200", "--head_size", "64", "--rounds", "1"]


def test_it_checks_and_times_with_nothing_but_torch():
    run = [sys.executable, "-X", "importtime", "-m", "visualgen.kernels", *QUICK]
    result = subprocess.run(run, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "1.00x sdpa" in result.stdout and "WRONG" not in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"pydantic", "diffusers", "transformers", "typer", "yaml", "PIL"}


def test_a_wrong_kernel_fails_it(monkeypatch, capsys):
    monkeypatch.setattr(command, "int8_attention", lambda q, k, v: command.dense_attention(q, k, v.roll(1, 2)))
    assert command.main(QUICK) == 1 and "WRONG" in capsys.readouterr().out
