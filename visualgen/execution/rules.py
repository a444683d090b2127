"""What a valid config does here, whatever the model. Each key works, is refused by name, or is noted as idle."""

import importlib.util
from collections.abc import Iterator, Sequence

from visualgen.checkpoint.calibration import calibrate
from visualgen.checkpoint.families.cosmos3 import DEFAULTS
from visualgen.checkpoint.families.flux import FLUX
from visualgen.checkpoint.families.wan import WAN
from visualgen.checkpoint.family import Polynomial
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import (
    CacheDiTConfig,
    ParallelConfig,
    SkipSoftmaxAttentionConfig,
    SolAttentionConfig,
    TeaCacheConfig,
    VisualGenArgs,
)
from visualgen.config.quantization import asked_scheme, choose_scheme, vae_scheme
from visualgen.config.sections import CpuOffloadConfig, Section
from visualgen.errors import CheckpointError, ConfigError, quote, suggest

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


ALIASES = {"denoising_transformer": "transformer", "denoising_transformer_2": "transformer_2"}


def find_stages(
    config: CpuOffloadConfig, components: Sequence[str], default: Sequence[str], *, strict: bool = True
) -> list[tuple[str, ...]]:
    if not config.enable:
        return []
    listed = [[stage] if isinstance(stage, str) else stage for stage in config.stages or default]
    stages = [tuple(ALIASES.get(name, name) for name in stage) for stage in listed]
    for name in (name for stage in stages for name in stage if strict and name not in components):
        raise ConfigError(
            f"cpu_offload_config.stages: this model has no {quote(name)}; "
            f"it has {', '.join(components)}{suggest(name, components)}"
        )
    return stages


GUARDRAILS = ("text_guardrail", "video_guardrail")
FROM_DIFFUSERS = ("ulysses_size",)


def pads_prompts(checkpoint: Checkpoint) -> bool:
    """Whether all prompts reach the denoiser at one length, so that one CUDA graph serves them."""
    return checkpoint.family.name in (FLUX.name, WAN.name)


def offload_stages(args: VisualGenArgs, checkpoint: Checkpoint) -> list[tuple[str, ...]]:
    files = checkpoint.files
    large = ["reasoner", "generator"] if checkpoint.is_cosmos3 else [*files.encoders, *files.denoisers]
    return find_stages(args.cpu_offload_config, [*large, "vae", *GUARDRAILS], large)


def teacache_coefficients(config: TeaCacheConfig, checkpoint: Checkpoint, denoiser: str) -> Polynomial:
    key = "coefficients" if denoiser == "transformer" else "coefficients_2"
    found = getattr(config, key) or (checkpoint.teacache and checkpoint.teacache[config.use_ret_steps])
    if not found:
        raise ConfigError(
            f"cache_config.{key}: none are published for {checkpoint.name}; visualgen tune --fit teacache finds them"
        )
    return tuple(found)


def layout_problems(parallel: ParallelConfig, checkpoint: Checkpoint) -> Iterator[str]:
    heads, ulysses, tp = checkpoint.heads.key_values, parallel.ulysses_size, parallel.tp_size
    if not checkpoint.is_cosmos3:
        for key in (key for key in non_default(parallel) if key not in (*FROM_DIFFUSERS, "parallel_vae_split_dim")):
            yield f"parallel_config.{key}: {checkpoint.family.name} takes only ulysses_size, which diffusers provides"
    elif tp > (DEFAULTS | checkpoint.files.transformer)["intermediate_size"]:
        yield f"parallel_config.tp_size: the MLP is too narrow for {tp} ranks"
    if parallel.cfg_size == 2 and checkpoint.distilled:
        yield f"parallel_config.cfg_size: {checkpoint.name} is distilled, so it has no negative pass for a second rank"
    if heads % ulysses:
        yield f"parallel_config.ulysses_size: it must divide the {heads} KV heads (got {ulysses})"
    elif heads // ulysses < tp:
        yield f"parallel_config.tp_size: {heads} KV heads are too few for {tp} x {ulysses} ranks"


def model_problems(args: VisualGenArgs, checkpoint: Checkpoint) -> Iterator[str]:
    family, denoisers, layers = checkpoint.family, checkpoint.files.denoisers, sum(checkpoint.layers)
    sparse, cache, lora = args.attention_config.sparse_attention_config, args.cache_config, args.runtime_lora_config
    for key in (key for key in args.pipeline_config if key not in family.pipeline_config):
        yield f"pipeline_config.{key}: unknown key; {family.name} takes {', '.join(family.pipeline_config) or 'none'}"
    yield from layout_problems(args.parallel_config, checkpoint)
    if args.parallel_config.ranks > 1 and not checkpoint.is_cosmos3 and (sparse or isinstance(cache, CacheDiTConfig)):
        yield f"parallel_config: on several ranks, {family.name} takes neither sparse attention nor cache_dit"
    if isinstance(sparse, SolAttentionConfig) and max(sparse.dense_layers or [0]) >= layers:
        yield f"attention_config.sparse_attention_config.dense_layers: the layers run from 0 to {layers - 1}"
    if isinstance(cache, CacheDiTConfig) and cache.Fn_compute_blocks + cache.Bn_compute_blocks > min(checkpoint.layers):
        yield f"cache_config: Fn_compute_blocks and Bn_compute_blocks add up to over {min(checkpoint.layers)} blocks"
    if args.vae_config.quant_conv_config and not checkpoint.has_wan_vae:
        yield f"vae_config.quant_conv_config: it is for Wan's VAE, which {family.name} does not use"
    if lora and len(denoisers) > 1 and not lora.target_components:
        yield f"runtime_lora_config.target_components: name {' or '.join(denoisers)}, or both"
    for name in (lora.target_components or denoisers) if lora else ():
        if name not in denoisers:
            yield f"runtime_lora_config.target_components: there is no {quote(name)}, only {', '.join(denoisers)}"
        elif denoisers[name].get("quantization_config"):
            yield f"runtime_lora_config: the checkpoint's {name} is quantized, so no adapter can be fused into it"


def refuse_incompatible(args: VisualGenArgs, checkpoint: Checkpoint) -> None:
    if checkpoint.files.vae.get("quantization_config"):
        raise CheckpointError(f"the VAE of {checkpoint.name} is packed: not built: reading a quantized VAE")
    if lines := list(model_problems(args, checkpoint)):
        raise ConfigError("\n".join(lines))
    offload_stages(args, checkpoint)
    for name, config in checkpoint.files.denoisers.items():  # each of these raises if it cannot be done
        choose_scheme(args.quant_config, config)
        if isinstance(args.cache_config, TeaCacheConfig):
            teacache_coefficients(args.cache_config, checkpoint, name)
        if isinstance(sparse := args.attention_config.sparse_attention_config, SkipSoftmaxAttentionConfig):
            calibrate(sparse, checkpoint, name)


def idle_model_keys(args: VisualGenArgs, checkpoint: Checkpoint) -> Iterator[str]:
    if args.model not in ("", checkpoint.name):
        yield f"model: {quote(args.model)} in the config is idle, as {checkpoint.name} was asked for"
    if args.revision and not checkpoint.location.commit:
        yield f"revision: {quote(args.revision)} is idle, as {checkpoint.name} is not a Hub id"
    if args.cuda_graph_config.enable and not pads_prompts(checkpoint):
        yield (
            f"cuda_graph_config.enable is idle, as {checkpoint.family.name} does not pad its prompts: "
            "each new length would cost a capture and an extra pass"
        )
    cache = args.cache_config
    if isinstance(cache, TeaCacheConfig) and cache.coefficients_2 and len(checkpoint.files.denoisers) == 1:
        yield "cache_config.coefficients_2 is idle, as the model has one transformer"
