"""The package as users install it: from a wheel built from the sdist, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import INT8, ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("compiler", [True, False], ids=["with a compiler", "without"])
def test_an_installed_wheel_generates(tmp_path, compiler):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "outputs")
    )
    environment = os.environ | ({} if compiler else {"CC": "absent-cc", "CXX": "absent-c++"})
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", tmp_path, source], env=environment, check=True, capture_output=True
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    # -S keeps the editable install's import hook out, so the libraries are put on the path by hand.
    path = [str(tmp_path / "site"), *(entry for entry in sys.path if entry.endswith("site-packages"))]
    command = ["generate", "a red car", "-o", "car.mp4", "--receipt", "r.json", "--visual_gen_args", INT8]
    subprocess.run(
        [sys.executable, "-S", "-m", "visualgen", *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        check=True,
    )
    receipt = json.loads((tmp_path / "r.json").read_text())
    assert receipt["kernels"]["attention"].startswith("int8-cpu" if compiler else "sdpa")
    assert any("was not built" in warning for warning in receipt["warnings"]) != compiler
