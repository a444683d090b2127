"""From a layer's q, k and v to the kernel that the execution plan chose."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend

from visualgen.attention.sparse import AttentionContext, SparseResult, is_sparse_call, sparse_attention
from visualgen.execution.kernels import SDPA, AttentionKernel
from visualgen.execution.plan import Sparsity
from visualgen.kernels import int8
from visualgen.kernels.arithmetic import WIDE
from visualgen.kernels.dense import dense_attention, flash_gives_lse
from visualgen.kernels.reference import emulated_attention
from visualgen.kernels.vendors import unsupported_feature, vendor_attention

OnAttention = Callable[[AttentionContext, Tensor, Tensor, Tensor, Tensor | None], object]  # gets q, k, v and the mask
OnSparse = Callable[[AttentionContext, SparseResult], object]


def run_kernel(kernel: AttentionKernel, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Attend by one kernel. The options are `attn_mask`, `is_causal`, `scale`, `return_lse` and `blocks`."""
    match kernel.implementation:
        case "sdpa":
            return dense_attention(q, k, v, **options)
        case "sdpa-reversed":
            if options.get("attn_mask") is not None:
                options["attn_mask"] = options["attn_mask"].flip(-1)
            return dense_attention(q, k.flip(2), v.flip(2), **options)
        case "cudnn":
            return dense_attention(q, k, v, backend=SDPBackend.CUDNN_ATTENTION, **options)
        case "vendor":
            return vendor_attention(kernel.name, q, k, v, **options)
        case "int8-cpu" if kernel.recipe:
            return int8.in_blocks(q, k, v, smooth_k=kernel.recipe.smooth_k, **options)
        case "triton" if kernel.recipe == WIDE and "blocks" not in options:
            return dense_attention(q, k, v, **options)  # with nothing to round and nothing to skip, SDPA is faster
        case "triton" if kernel.recipe:
            from visualgen.kernels.gpu.launch import triton_attention  # Triton is an extra

            return triton_attention(q, k, v, how=kernel.recipe, **options)
        case "emulated" if kernel.recipe:
            return emulated_attention(q, k, v, how=kernel.recipe, **options)
    raise NotImplementedError(f"run_kernel has no case for {kernel}")


@dataclass
class Attention:
    """One denoiser's attention during one request. It counts what a sparse method skips."""

    kernel: AttentionKernel = SDPA
    sparsity: Sparsity | None = None
    on_attention: OnAttention | None = None
    on_sparse: OnSparse | None = None
    # Pairs of a media query and a media key. With a sparse method, its dense calls count too.
    pairs: int = 0
    skipped_pairs: Tensor | int = 0  # stays on the device, so that no call waits for it
    ran_reference: bool = False  # for want of a fused kernel that gives the log-sum-exp
    sent_to_sdpa: str = ""  # what a call had that a vendor's kernel cannot take

    def attend(self, context: AttentionContext, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Compute softmax(q kᵀ) v on (batch, heads, tokens, head size) tensors, with `run_kernel`'s options."""
        if self.on_attention:
            self.on_attention(context, q, k, v, options.get("attn_mask"))
        if options.get("return_lse") and self.kernel.implementation == "sdpa" and not flash_gives_lse(q, k, v):
            self.ran_reference = True
        if self.kernel.implementation == "vendor" and not self.sent_to_sdpa:
            self.sent_to_sdpa = unsupported_feature(self.kernel.name, q, k, v, **options)
        if self.sparsity is None:
            return run_kernel(self.kernel, q, k, v, **options)

        batch, heads, queries, _ = q.shape
        pairs = batch * heads * (queries - context.text_queries(q, k)) * (k.shape[2] - context.text_length)
        self.pairs += pairs
        is_masked = options.get("attn_mask") is not None or bool(options.get("is_causal"))
        if not pairs or not is_sparse_call(self.sparsity, context, is_masked):
            return run_kernel(self.kernel, q, k, v, **options)

        block_options: dict[str, Any] = options | {"return_lse": True}
        block_kernel = partial(run_kernel, self.kernel, **block_options)
        result = sparse_attention(self.sparsity, context, q, k, v, block_kernel, options.get("scale"))
        self.skipped_pairs += pairs - result.kept_pairs()
        if self.on_sparse:
            self.on_sparse(context, result)
        return (result.out, result.lse) if options.get("return_lse") else result.out
