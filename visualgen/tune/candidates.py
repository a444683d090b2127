"""The recipes worth measuring for a device."""

from collections.abc import Iterator
from dataclasses import dataclass

from visualgen.attention.select import Kernel, arithmetic_of, emulated, select_kernel
from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE, RECIPES
from visualgen.kernels import arithmetic
from visualgen.kernels.arithmetic import Arithmetic
from visualgen.kernels.measure import sm_of


@dataclass(frozen=True)
class Candidate:
    config: AttentionConfig
    kernel: Kernel
    eligible: bool  # the target has a kernel for it

    @property
    def timed(self) -> bool:
        return not self.kernel.name.startswith("emulated")

    @property
    def label(self) -> str:
        quant = self.config.quant_attention_config
        if quant is None:
            return f"{self.config.backend} dense"
        blocks = f" ({quant.q_block_size},{quant.k_block_size},{quant.v_block_size})"
        blocks *= bool(quant.q_block_size or quant.v_block_size)
        return f"{self.config.backend} {quant.qk_dtype}/{quant.v_dtype}{blocks}" + " smooth_k" * quant.smooth_k


def every_recipe() -> Iterator[tuple[AttentionConfig, Arithmetic]]:
    """One config for each arithmetic. Of two that are the same, TRTLLM's goes: trtllm-serve ignores it on Cosmos3."""
    found = {}
    for backend, recipes in RECIPES.items():
        for recipe in recipes:
            for smooth_k in (True, False) if recipe.q_block_size else (False,):
                quant = recipe._asdict() | {"smooth_k": smooth_k}
                config = AttentionConfig.model_validate({"backend": backend, "quant_attention_config": quant})
                found[arithmetic_of(config)] = config
    return ((config, how) for how, config in found.items() if how)


def find_candidates(device: str, absent_sm: int | None, head_size: int, all_recipes: bool) -> Iterator[Candidate]:
    """For `device`, or with `absent_sm`, for a GPU that can only be emulated here."""
    sm = absent_sm or (sm_of(device) if device == "cuda" else None)
    if device == "cuda" and not absent_sm:  # on some GPUs, cuDNN's dense kernel is the one to beat
        config = AttentionConfig(backend="CUDNN")
        yield Candidate(config, select_kernel(config, device, head_size), True)
    for config, how in every_recipe():
        if sm:
            native = arithmetic.native(how, sm) if head_size <= arithmetic.MAX_HEAD_SIZE else None
        else:  # the CPU kernel has its own scales, so one INT8 recipe stands for all
            native = how if how.q_block == HOPPER_RECIPE.q_block_size else None
        if native:
            kernel = emulated(native) if absent_sm else select_kernel(config, device, head_size)
            yield Candidate(config, kernel, True)
        elif all_recipes:
            yield Candidate(config, emulated(how), False)
