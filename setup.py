"""Builds the C++ kernel, and copies the cookbook into the wheel. Everything else is in pyproject.toml."""

import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CCompilerError, ExecError, PlatformError

# No -ffast-math: the kernel rounds by adding a constant, and must see NaN. No -march: it picks at run time.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast", "-Wno-psabi"]


class BuildKernel(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compile_files = self.compiler.compile

        def side_by_side(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = side_by_side
        # On macOS a second OpenMP runtime beside torch's aborts the process.
        for threading in ["-fopenmp", "-pthread"] if sys.platform == "linux" else ["-pthread"]:
            ext.extra_compile_args, ext.extra_link_args = [*FLAGS, threading], [threading]
            try:
                return super().build_extension(ext)
            except (CCompilerError, ExecError, PlatformError, OSError) as error:
                self.warn(f"could not build the INT8 kernel with {threading}: {error}")
        self.warn("visualgen will work without it, with attention in float32 at less than half the speed")


class BuildWithCookbook(build_py):
    """Adds what `visualgen init` writes and `sample` finds. An editable install reads the clone's own."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        target = Path(self.build_lib, "visualgen/cookbook_files")
        shutil.rmtree(target, ignore_errors=True)  # an earlier build's
        for name in runpy.run_path("visualgen/cookbook.py")["cookbook_files"]():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(name, target / name)


kernel = Extension(
    "visualgen.kernels._int8",
    sources=sorted(glob("visualgen/kernels/csrc/*.cpp")),
    depends=sorted(glob("visualgen/kernels/csrc/*.h")),
    optional=True,
    py_limited_api=True,
)
setup(ext_modules=[kernel], cmdclass={"build_ext": BuildKernel, "build_py": BuildWithCookbook})
