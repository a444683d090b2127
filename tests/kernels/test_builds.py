"""The C++ on its own: under sanitizers, and on an emulated Arm CPU."""

import shutil
import subprocess

import pytest

from tests.helpers import ROOT
from visualgen.kernels import library

pytestmark = pytest.mark.slow
SOURCES = ROOT / "visualgen/kernels/csrc"
CROSS, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"


def build(compiler, flags, program):
    common = ["-std=c++17", "-pthread", "-fno-strict-aliasing", "-Wno-psabi", "-Wall", "-Wextra", f"-I{SOURCES}"]
    sources = [*SOURCES.glob("*.cpp"), ROOT / "tests/kernels/ragged_shapes.cpp"]
    subprocess.run([compiler, *common, *flags, *sources, "-o", program], check=True)
    return program


def right_paths(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return tuple(library.PATHS[int(number)] for number in result.stdout.split())


def test_every_path_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    program = build("c++", ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], tmp_path / "run")
    assert right_paths(program) == library.usable_paths()


@pytest.mark.skipif(not (shutil.which(CROSS) and shutil.which(QEMU)), reason=f"needs {CROSS} and {QEMU}")
def test_arm_takes_the_dot_product_only_where_it_has_one(tmp_path):
    program = build(CROSS, ["-O3", "-ffp-contract=fast", "-static"], tmp_path / "run")
    assert right_paths(QEMU, "-cpu", "neoverse-n1", program) == ("portable", "neon")
    assert right_paths(QEMU, "-cpu", "cortex-a53", program) == ("portable",)
