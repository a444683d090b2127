"""The dtype that a model computes in: the one that is asked for, or its own where the device runs that natively."""

from collections.abc import Iterator

from visualgen.checkpoint.reader import Checkpoint
from visualgen.checkpoint.stored_dtype import stored_dtype
from visualgen.errors import ConfigError, quote
from visualgen.execution.devices import Device

ITEMSIZES = {"bfloat16": 2, "float32": 4}
SLOW_BFLOAT16 = "this CPU has no bfloat16 instructions, so bfloat16 is several times slower here than --dtype float32"


def check_dtype(dtype: object) -> str | None:
    """Return the name of a dtype that is given by name or as torch's own. Raises ConfigError if it is not built."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name not in ITEMSIZES:
        raise ConfigError(f"the dtype must be {' or '.join(ITEMSIZES)} (got {quote(name)})")
    return name


def default_dtype(device: Device, checkpoint: Checkpoint | None = None) -> str:
    """Choose bfloat16 on a GPU, and on a CPU that runs it natively if the checkpoint is stored so. Else float32."""
    if device.type == "cuda":
        return "bfloat16"
    if checkpoint is None or not device.has_bfloat16:
        return "float32"
    stored = stored_dtype(checkpoint)
    if stored is None and checkpoint.location.commit:  # a guess: the engine plans again once it has the files
        return "bfloat16"
    return "bfloat16" if stored == "bfloat16" else "float32"


def awaits_download(checkpoint: Checkpoint, device: Device) -> bool:
    """Say whether the default dtype depends on weights that are still on the Hub."""
    if device.type != "cpu" or not device.has_bfloat16 or not checkpoint.location.commit:
        return False
    return stored_dtype(checkpoint) is None


def dtype_warnings(dtype: str, device: Device) -> Iterator[str]:
    if dtype == "bfloat16" and device.type == "cpu" and not device.has_bfloat16:
        yield SLOW_BFLOAT16
