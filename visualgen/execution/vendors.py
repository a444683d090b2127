"""Other makers' attention packages: which are installed, and what each can run. Nothing here imports them."""

from collections.abc import Collection
from functools import cache
from importlib import metadata
from typing import NamedTuple

from visualgen.kernels.arithmetic import MAX_HEAD_SIZE


class Vendor(NamedTuple):
    name: str  # of its kernel, in receipts
    package: str  # as pip knows it
    major_version: int
    sms: Collection[int]  # the GPUs that it has code for
    how_to_install: str

    def installed_version(self) -> str | None:
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return None

    def is_installed(self) -> bool:
        """Say whether the package is there in the major version that we call."""
        return (self.installed_version() or "").startswith(f"{self.major_version}.")

    def obstacle(self, installed: Collection[str], sm: int, head_size: int, dtype: str) -> str:
        """Say why it cannot run such a model on such a GPU, or return ""."""
        if sm not in self.sms:
            return f"it has no kernel for sm_{sm}"
        if dtype not in ("bfloat16", "float16"):
            return f"it takes 16-bit floats, not {dtype}"
        if head_size % 8 or head_size > MAX_HEAD_SIZE:
            return f"we give it head sizes that are multiples of 8 up to {MAX_HEAD_SIZE}, not {head_size}"
        if self.name not in installed:
            return f"it is not installed ({self.how_to_install})"
        return ""


FLASH_ATTN_4 = Vendor("flash-attn-4", "flash-attn-4", 4, range(80, 130), "pip install --pre flash-attn-4")
# PyPI's sageattention 1.0.6 has a function of the same name, which is an older and slower kernel.
SAGE_ATTENTION_2 = Vendor(
    "sageattention-2", "sageattention", 2, (80, 86, 89, 90, 120), "build it from github.com/thu-ml/SageAttention"
)
VENDORS = (FLASH_ATTN_4, SAGE_ATTENTION_2)


@cache
def installed_vendors() -> frozenset[str]:
    """Name those that are installed. Whether they import, and are right, is for the self-test to find."""
    return frozenset(vendor.name for vendor in VENDORS if vendor.is_installed())
