"""Nothing else imports the benchmarks and the GPU's tests, so a renamed function would break them unnoticed."""

import importlib

import pytest

from tests.helpers import ROOT

FILES = [path for folder in ("benchmarks", "tests/gpu") for path in sorted((ROOT / folder).rglob("*.py"))]
MODULES = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in FILES if path.stem != "__init__"]


@pytest.mark.parametrize("name", MODULES)
def test_a_module_imports_and_runs_nothing(name, capsys):
    if name == "benchmarks.gpu.kernels":
        pytest.importorskip("triton", reason="`make test-slow` installs it")
    importlib.import_module(name)
    assert capsys.readouterr().out == ""
