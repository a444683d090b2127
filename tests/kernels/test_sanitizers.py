import subprocess

import pytest

from tests.helpers import ROOT

SOURCES = ROOT / "visualgen/kernels/csrc"


@pytest.mark.slow
def test_the_kernel_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-std=c++17", "-O1", "-pthread", "-fno-strict-aliasing", "-Wno-psabi", "-Wall", "-Wextra"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{SOURCES}"]
    sources = [*SOURCES.glob("*.cpp"), ROOT / "tests/kernels/ragged_shapes.cpp"]
    subprocess.run(["c++", *flags, *sources, "-o", tmp_path / "run"], check=True)
    result = subprocess.run([tmp_path / "run"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "clean\n"), result.stderr
