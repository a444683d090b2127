"""Builds and installs the package as users do, with pip and outside the checkout. Only its libraries are borrowed."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

from filelock import FileLock

from tests.helpers import ROOT


def run(*command, cwd, variables=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | (variables or {})
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def committed_files():
    """What a commit of the working tree would hold."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return [name for name in listed if (ROOT / name).is_file()]


def copy_source(source):
    for name in committed_files():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    return source


def install(requirement, folder, variables=None):
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-cache-dir", requirement, cwd=folder, variables=variables)
    # This lends it our libraries, but does not run their folder's .pth files, one of which leads to the checkout.
    (next(folder.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def install_wheel_once(folder):
    """Install a wheel that was built from the sdist, and return its bin folder. The tests' processes share it."""
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            source = copy_source(folder / "source")
            (source / "cookbooks/outputs").mkdir(exist_ok=True)
            (source / "cookbooks/outputs/left-by-a-run.png").touch()
            run(sys.executable, "-m", "build", "--outdir", folder, cwd=source)
            shutil.rmtree(source)
            install(next(folder.glob("*.whl")), folder / "venv")
            (folder / "done").touch()
    return folder / "venv/bin"
