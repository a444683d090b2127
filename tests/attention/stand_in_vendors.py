"""Packages that pass for flash-attn-4 4.0.0b43 and SageAttention 2. They compute in float64, on any device.

Each has its original's arguments, results, demands and quirks, as read from that package's source.
"""

import math

import torch

from tests.kernels.oracle import exact

HALVES = (torch.float16, torch.bfloat16)
calls = []


def flash_attn_func(
    q,
    k,
    v,
    qv=None,
    gather_kv_indices=None,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
    learnable_sink=None,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    score_mod=None,
    score_mod_bwd=None,
    mask_mod=None,
    aux_tensors=None,
    aux_scalars=None,
    block_sparse_tensors=None,
    block_sparse_tensors_bwd=None,
    return_lse=False,
    gather_bwd_recompute_p=False,
    gather_bwd_token_chunk=None,
    config=None,
    scales=None,
):
    """Tokens come before heads, but not in the log-sum-exp. It always returns a pair."""
    calls.append("flash-attn-4")
    assert qv is None and gather_kv_indices is None
    assert q.dtype in HALVES and q.dtype == k.dtype == v.dtype
    assert q.shape[2] % k.shape[2] == 0
    assert all(8 <= size <= 128 and size % 8 == 0 for size in (q.shape[3], v.shape[3]))  # sm_100's limits
    assert softmax_scale is None or softmax_scale > 0
    queries = q.shape[1]
    keys = k.shape[1]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal else None
    out, lse = exact(*(x.transpose(1, 2) for x in (q, k, v)), attn_mask=mask, scale=softmax_scale)
    return out.transpose(1, 2).to(q.dtype).contiguous(), lse.float() if return_lse else None


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    """It returns a pair only with the log-sum-exp, and drops any keyword that it does not know, such as a mask."""
    calls.append("sageattention-2")
    assert q.dtype in HALVES and q.dtype == k.dtype == v.dtype
    assert q.shape[3] == v.shape[3] <= 128
    assert all(x.stride(3) == 1 for x in (q, k, v))
    if tensor_layout == "NHD":
        q, k, v = (x.detach().transpose(1, 2) for x in (q, k, v))
    assert not is_causal or q.shape[2] == k.shape[2]
    scale = q.shape[3] ** -0.5 if sm_scale is None else sm_scale
    mean = k.double().mean(2, keepdim=True)
    out, lse = exact(q, k.double() - mean, v, is_causal=is_causal, scale=scale)
    out = (out.transpose(1, 2) if tensor_layout == "NHD" else out).to(q.dtype).contiguous()
    if not return_lse:
        return out
    return out, (lse + scale * (q.double() @ mean.mT).squeeze(3)).float()  # it fails with grouped heads


def with_lse_in_base_2(function):
    def faulty(*tensors, return_lse=False, **options):
        result = function(*tensors, return_lse=return_lse, **options)
        return (result[0], result[1] / math.log(2)) if return_lse else result

    return faulty


def centring_k_in_place(function):
    return lambda q, k, v, **options: function(q, k.sub_(k.mean(1, keepdim=True)), v, **options)


def with_heads_paired_wrongly(function):
    return lambda q, k, v, **options: function(q, k, v.flip(2), **options)


# By kernel: the name and version for pip, the module, and its function.
PACKAGES = {
    "flash-attn-4": ("flash_attn_4", "4.0.0b43", "flash_attn/cute", "flash_attn_func"),
    "sageattention-2": ("sageattention", "2.2.0", "sageattention", "sageattn"),
}


def write_package(folder, kernel, fault=None, version=None):
    """Put a stand-in into `folder`, as pip would. A fault is one of the wrappers above, or "import"."""
    name, usual_version, module, function = PACKAGES[kernel]
    version = version or usual_version
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.4\nName: {name}\nVersion: {version}\n")
    lines = [f"from {__name__} import *"]
    if fault == "import":
        lines.append("raise OSError('undefined symbol: _ZN3c104cuda9SetDeviceEi')")
    elif fault:
        lines.append(f"{function} = {fault}({function})")
    (folder / module).mkdir(parents=True)
    (folder / module / "__init__.py").write_text("\n".join(lines))
