"""The package as users install it, with pip and outside the checkout."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image

from tests.helpers import INT8, ROOT
from tests.installing import committed_files, copy_source, install, run
from visualgen.media.video import decode_video

pytestmark = pytest.mark.slow
NO_COMPILER = {"CC": "absent-cc", "CXX": "absent-c++"}
COOKBOOK = ("assets/", "configs/", "cookbooks/", "docs/")


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def check_it_is_whole(programs, folder):
    found = Path(run(programs / "python", "-c", "import visualgen; print(visualgen.__path__[0])", cwd=folder).strip())
    assert found.is_relative_to(programs.parent)
    wanted = [name for name in committed_files() if name.startswith("visualgen/") and "/csrc/" not in name]
    assert [name for name in wanted if not (found.parent / name).is_file()] == []
    run(programs / "visualgen", "init", "book", cwd=folder)
    assert files_in(folder / "book") == {name for name in committed_files() if name.startswith(COOKBOOK)}


def check_it_generates(programs, folder, kernel, files):
    for name in files:
        flags = ["--seed", "0", "--receipt", "receipt.json", "--visual_gen_args", INT8]
        run(programs / "visualgen", "generate", "a red car drives right", "-o", name, *flags, cwd=folder)
        receipt = json.loads((folder / "receipt.json").read_text())
        assert receipt["kernels"]["attention"].startswith(kernel) and not receipt["flags"]
        assert any("was not built" in warning for warning in receipt["warnings"]) == (kernel == "sdpa")
    assert decode_video((folder / "car.mp4").read_bytes()).shape == (17, 64, 96, 3)
    assert "car.png" not in files or Image.open(folder / "car.png").size == (96, 64)


def test_a_wheel_from_the_sdist_generates(installed_wheel, tmp_path):
    (wheel,) = installed_wheel.parents[1].glob("*.whl")
    assert wheel.stat().st_size < 40e6
    check_it_is_whole(installed_wheel, tmp_path)
    check_it_generates(installed_wheel, tmp_path, "int8-cpu", ["car.png", "car.mp4"])


@pytest.mark.parametrize(
    ("variables", "kernel", "files"),
    [({}, "int8-cpu", ["car.png", "car.mp4"]), (NO_COMPILER, "sdpa", ["car.mp4"])],
    ids=["with a compiler", "without one"],
)
def test_a_copy_from_a_git_url_generates(tmp_path, variables, kernel, files):
    source = copy_source(tmp_path / "source")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *command, cwd=source)
    programs = install(f"git+{source.as_uri()}", tmp_path / "venv", variables)
    shutil.rmtree(source)
    check_it_is_whole(programs, tmp_path)
    check_it_generates(programs, tmp_path, kernel, files)


@pytest.mark.parametrize(
    ("package", "version"),
    [("av", "17.0"), ("pillow", "11.0"), ("python-multipart", "0.0.24"), ("transformers", "5.2")],
)
def test_pip_would_not_keep_a_version_that_is_known_to_fail(package, version):
    """.ci/test-lowest shows that the lower bounds themselves work."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = (each for each in map(Requirement, listed) if each.name == package)
    assert version not in requirement.specifier
