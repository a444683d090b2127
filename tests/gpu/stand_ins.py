"""What takes the place of Triton's and Inductor's code when there is no GPU."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from visualgen.device import probe_device
from visualgen.execution.devices import find_gpu


@contextmanager
def triton_on(device):
    """Yield the facts of the GPU whose kernels are to run. A CPU runs an H100's, in Triton's interpreter."""
    if device == "cuda":
        yield probe_device(device)
        return
    from tests.kernels.interpreter import mend

    with pytest.MonkeyPatch.context() as patch:
        mend(patch)
        yield replace(find_gpu("H100").as_device(), vendors=frozenset())


@contextmanager
def compiler_on(device):
    """A CPU traces what is compiled, and then runs it as it is: building C++ for it would take minutes."""
    with torch.compiler.set_stance(force_backend=None if device == "cuda" else "eager"):
        yield
