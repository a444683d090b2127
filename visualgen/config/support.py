"""What a valid config does here, whatever the model. Each key works, is refused by name, or is noted as idle."""

import importlib.util
from collections.abc import Iterator

from visualgen.config.args import VisualGenArgs
from visualgen.config.base import Section
from visualgen.config.cache import CacheDiTConfig
from visualgen.config.quantization import asked_scheme, vae_scheme
from visualgen.errors import ConfigError
from visualgen.hints import quote

MASK_POLICIES = ("slow", "medium", "fast", "ultra")


def non_default(section: Section) -> list[str]:
    fields = type(section).model_fields
    return [name for name, value in section if value != fields[name].default]


def compiles(args: VisualGenArgs, device: str | None) -> bool:
    """It is upstream's default. On a CPU it takes longer than most runs, so there the file must say so."""
    config = args.torch_compile_config
    return config.enable and (device == "cuda" or "enable" in config.model_fields_set)


def cache_problems(cache: CacheDiTConfig) -> Iterator[str]:
    if not importlib.util.find_spec("cache_dit"):
        yield "cache_config: cache_dit needs its package: pip install 'visualgen[cache-dit]'"
    if not cache.Fn_compute_blocks:
        yield "cache_config.Fn_compute_blocks: at least one block must run, as its change decides"
    if (policy := cache.scm_steps_mask_policy) not in (None, *MASK_POLICIES):
        yield f"cache_config.scm_steps_mask_policy: {quote(policy)} is not one of {', '.join(MASK_POLICIES)}"


def combination_problems(args: VisualGenArgs, device: str | None) -> Iterator[str]:
    parallel, sparse, cache = args.parallel_config, args.attention_config.sparse_attention_config, args.cache_config
    if isinstance(cache, CacheDiTConfig):
        yield from cache_problems(cache)
    if sparse and parallel.key_ranks > 1:
        yield "attention_config: skip_softmax needs each query's running peak, which ring_size and attn2d_size split"
    if parallel.parallel_vae_size > 1 and args.vae_config.quant_conv_config:
        yield "parallel_config.parallel_vae_size: each strip would get its own scales from vae_config, and so a seam"
    if compiles(args, device) and args.torch_compile_config.enable_fullgraph and parallel.breaks_graphs:
        yield "torch_compile_config.enable_fullgraph: tp_size and async_ulysses exchange tensors in mid-block"
    if args.cuda_graph_config.enable and device == "cuda":
        for what, chosen in (
            ("sparse attention, which picks its blocks on the host", sparse),
            ("cache_dit, whose decisions a graph would freeze", isinstance(cache, CacheDiTConfig)),
            ("several ranks", parallel.ranks > 1),
        ):
            if chosen:
                yield f"cuda_graph_config.enable: graphs cannot be combined with {what}"


def refuse_unsupported(args: VisualGenArgs, device: str | None = None) -> None:
    """Without a device, refuse only what no device can run. That needs no torch, so it is instant."""
    asked_scheme(args.quant_config)
    vae_scheme(args.vae_config.quant_conv_config)
    if lines := list(combination_problems(args, device)):
        raise ConfigError("\n".join(lines))


def idle_attention_keys(args: VisualGenArgs, device: str, emulate: bool) -> Iterator[str]:
    attention = args.attention_config
    quant, sparse = attention.quant_attention_config, attention.sparse_attention_config
    if quant and (quant.qk_dtype, device, emulate) == ("int8", "cpu", False):
        yield "quant_attention_config: v_dtype and the block sizes are idle, as the CPU kernel has its own scales"
    if not (quant or sparse) and emulate:
        yield "emulate is idle, as the config has no quant_attention_config"
    if not (quant or sparse) and attention.backend != "VANILLA" and (attention.backend, device) != ("CUDNN", "cuda"):
        yield f"attention_config.backend: {attention.backend} without a recipe runs as torch's dense SDPA"
    if sparse and {"threshold_scale_factor", "target_sparsity"} <= set(non_default(sparse)):
        yield "sparse_attention_config.target_sparsity is idle beside threshold_scale_factor"


def idle_keys(args: VisualGenArgs, device: str, emulate: bool = False) -> Iterator[str]:
    """Notes on what a config that passed `refuse_unsupported` sets to no effect."""
    yield from idle_attention_keys(args, device, emulate)
    parallel, offload, cache = args.parallel_config, args.cpu_offload_config, args.cache_config
    on_cpu, compiling = device == "cpu" and "it needs a GPU", compiles(args, device)
    reasons: dict[str, dict[str, object]] = {
        "cuda_graph_config": {"enable": on_cpu},
        "cpu_offload_config": dict.fromkeys(("stages", "pin_memory"), not offload.enable and "offloading is off"),
        "torch_compile_config": {
            "enable_fullgraph": not compiling and "compiling is off",
            "enable_autotune": "it is for TensorRT-LLM's own kernels",
        },
        "parallel_config": {
            "tp_layout": parallel.tp_size == 1 and "tp_size is 1",
            "parallel_vae_split_dim": parallel.parallel_vae_size == 1 and "parallel_vae_size is 1",
        },
        "runtime_lora_config": {"fuse_qkv": "no projection is fused here"},
    }
    reasons["cpu_offload_config"]["pin_memory"] = reasons["cpu_offload_config"]["pin_memory"] or on_cpu
    if isinstance(cache, CacheDiTConfig):
        reasons["cache_config"] = {
            "enable_separate_cfg": "each guidance branch always has its own cache",
            "taylorseer_order": not cache.enable_taylorseer and "enable_taylorseer is off",
            "scm_steps_policy": not cache.scm_steps_mask_policy and "there is no scm_steps_mask_policy",
            "force_refresh_step_policy": not cache.force_refresh_step_hint and "there is no force_refresh_step_hint",
        }
    for name, keys in reasons.items():
        for key in non_default(section) if (section := getattr(args, name)) else ():
            if reason := keys.get(key):
                yield f"{name}.{key} is idle, as {reason}"
    if args.enable_layerwise_nvtx_marker and on_cpu:
        yield "enable_layerwise_nvtx_marker: on a CPU the layers are marked for torch.profiler alone"
