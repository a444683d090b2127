import os
import pickle
import re
import subprocess
import sys
import time
import tomllib
from functools import partial

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from tests.helpers import ROOT, run_cli
from visualgen.cli import app
from visualgen.doctor import format_line, installation, list_checks, trials
from visualgen.doctor.checks import Check, Diagnosis, run_checks

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def statuses(report):
    return {name: status for status, name in re.findall(r"^(ok|skip|FAIL) +(.+?)  ", report, re.MULTILINE)}


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"visualgen {PROJECT['version']}\n")


def test_every_dependency_is_checked():
    assert set(installation.PACKAGES) == {re.match(r"[\w-]+", each)[0] for each in PROJECT["dependencies"]}


def test_a_package_that_is_too_old_fails(monkeypatch):
    monkeypatch.setattr(installation.metadata, "version", lambda package: "9.0")
    (finding,) = installation.check_package("av")
    assert finding.status == "FAIL" and "9.0, but visualgen needs >=" in finding.text


def test_a_wrong_kernel_fails_and_hides_no_other(monkeypatch):
    monkeypatch.setattr("visualgen.kernels.int8_linear.int8_linear", lambda rows, *others: rows)
    found = {finding.name: finding.status for finding in trials.check_weight_formats("cpu")}
    assert found.pop("weights INT8") == "FAIL" and set(found.values()) == {"ok"}


def test_a_check_that_crashes_raises_or_hangs_hides_no_other():
    checks = [
        Check("exit", partial(exec, "import os; os._exit(3)")),
        Check("error", partial(int, "x")),
        Check("last", partial(list, [Diagnosis("ok", "last", "it ran")])),
    ]
    exited, raised, last = run_checks(checks)
    assert exited == ("FAIL", "exit", "its process died: exit code 3")
    assert raised.status == "FAIL" and raised.text.startswith("ValueError") and last.status == "ok"
    (hung,) = run_checks([Check("sleep", partial(time.sleep, 1))], timeout=0.01)
    assert hung.status == "FAIL" and "no answer" in hung.text


def test_the_report_lists_each_line_and_the_exit_code_tells_of_a_failure(monkeypatch, tmp_path):
    def report(*lines):
        monkeypatch.setattr("visualgen.doctor.run_checks", lambda checks: [Diagnosis(*line) for line in lines])
        return CliRunner().invoke(app, ["doctor", "-o", str(tmp_path / "car.png")])

    passed = report(("ok", "torch", "2.13"), ("skip", "CUDA", "none"))
    assert statuses(passed.output) == {"torch": "ok", "CUDA": "skip"}
    assert passed.exit_code == 0 and passed.output.endswith("```\nNothing failed.\n")
    failed = report(("FAIL", "av", "two\nlines"), ("ok", "torch", "2.13"), ("FAIL", "MP4", "x" * 9000))
    assert failed.exit_code == 1 and failed.output.endswith("```\nFailed: av, MP4.\n")
    assert "two lines" in failed.output and len(failed.output) < 1000


def test_an_output_that_is_no_png_is_refused_before_any_check(tmp_path):
    result = CliRunner().invoke(app, ["doctor", "-o", str(tmp_path / "car.jpg")])
    assert result.exit_code == 2 and "must end in .png" in result.output and "```" not in result.output


def test_every_check_can_be_sent_to_another_process_and_passes_here(tmp_path):
    found = {}
    for check in pickle.loads(pickle.dumps(list_checks("cpu", tmp_path / "car.png"))):
        found |= {line.name: line for line in check.run()}
    assert [line for line in found.values() if line.status == "FAIL"] == []
    assert found["torch"].text == torch.__version__
    assert {"host memory", "CPU kernel", "attention vsa", "weights INT8", "picture", "MP4"} <= set(found)
    assert Image.open(tmp_path / "car.png").size == (96, 64)


def test_private_settings_are_named_without_their_values(monkeypatch):
    monkeypatch.setenv("HF_HOME", "/home/ada/models")
    monkeypatch.setenv("VISUALGEN_DEVICE", "cpu")
    settings = {line.name: line.text for line in installation.describe_system()}["settings"]
    assert "VISUALGEN_DEVICE=cpu" in settings and "HF_HOME is set" in settings and "ada" not in settings


def test_a_package_that_cannot_be_imported_fails_with_the_cause(monkeypatch):
    monkeypatch.setitem(sys.modules, "ftfy", None)
    (line,) = installation.check_package("ftfy")
    assert line.status == "FAIL" and "cannot be imported: ModuleNotFoundError" in line.text


@pytest.fixture
def add_program(tmp_path, monkeypatch):
    """Empties PATH, and gives a function that puts a shell script on it."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)

    def add(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return add


def test_the_compiler_is_the_one_in_cxx_or_else_a_usual_one(add_program, monkeypatch):
    def check():
        (line,) = installation.check_compiler()
        return f"{line.status}: {line.text}"

    assert check().startswith("skip: there is no g++ or clang++")
    add_program("clang++", "echo clang 19; echo more")
    assert check() == "ok: clang 19"
    monkeypatch.setenv("CXX", "ccache g++")
    assert check().startswith("skip: CXX names ccache")
    add_program("ccache", 'echo "$@"')
    assert check() == "ok: g++ --version"


def test_a_machine_without_a_gpu_needs_no_driver(add_program):
    assert list(installation.check_driver()) == [("skip", "NVIDIA driver", "there is no nvidia-smi")]
    add_program("nvidia-smi", "echo no devices; exit 6")
    assert list(installation.check_driver()) == [
        ("skip", "NVIDIA driver", "nvidia-smi ended with code 6: no devices\n")
    ]
    add_program("nvidia-smi", "echo 580.1, H100")
    assert list(installation.check_driver()) == [("ok", "NVIDIA driver", "580.1, H100")]


def test_the_module_runs_without_the_command_and_takes_no_arguments():
    result = subprocess.run([sys.executable, "-m", "visualgen.doctor", "--help"], capture_output=True, text=True)
    assert result.returncode == 1 and "takes no arguments" in result.stderr


def test_secrets_and_the_home_folder_are_hidden(monkeypatch):
    monkeypatch.setenv("VISUALGEN_API_KEY", "open-sesame")
    monkeypatch.setenv("HOME", "/home/ada")
    text = f"open-sesame hf_{'a' * 34} https://ada:word@proxy.example /home/ada/lib.so"
    assert format_line(Diagnosis("FAIL", "x", text)).endswith(
        "[hidden] [hidden] https://[hidden]@proxy.example ~/lib.so"
    )


@pytest.mark.slow
def test_a_sound_installation_passes(tmp_path):
    result = run_cli("doctor", "--device", "cpu", "-o", "new/car.png", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    found = statuses(result.stdout)
    wanted = ("torch", "compiler", "host memory", "TF32", "CPU kernel", "attention vsa", "weights INT8", "picture")
    assert [found[name] for name in wanted] == ["ok"] * len(wanted)
    assert Image.open(tmp_path / "new/car.png").size == (96, 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "module", "code", "failed", "passed"),
    [
        (["visualgen", "doctor"], "torch", "import os; os.kill(os.getpid(), 9)", "picture", "MP4"),
        (["visualgen.doctor"], "typer", "import os; raise OSError(os.environ['HF_TOKEN'])", "typer", "weights INT8"),
    ],
    ids=["torch kills its process", "the command's own library raises"],
)
def test_a_broken_import_is_reported_with_all_the_rest(tmp_path, command, module, code, failed, passed):
    (tmp_path / f"{module}.py").write_text(code)
    variables = os.environ | {"HF_TOKEN": "not-for-the-report", "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    result = subprocess.run(
        [sys.executable, "-m", *command], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300
    )
    found = statuses(result.stdout)
    assert result.returncode == 1 and "not-for-the-report" not in result.stdout
    assert (found[module], found[failed], found[passed], found["host memory"]) == ("FAIL", "FAIL", "ok", "ok")
