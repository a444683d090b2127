"""What a valid config does here. Each key works, is refused by name, or is noted as idle."""

from collections.abc import Iterator

from visualgen.config.args import VisualGenArgs
from visualgen.config.base import Section
from visualgen.config.weights import QuantConfig
from visualgen.errors import ConfigError


def non_default(section: Section) -> list[str]:
    fields = type(section).model_fields
    return [name for name, value in section if value != fields[name].default]


def unbuilt(args: VisualGenArgs, device: str | None) -> Iterator[tuple[str, str]]:
    """Keys that ask for something that visualgen cannot do yet, each with what that is."""
    attention, compiling = args.attention_config, args.torch_compile_config
    if sparse := attention.sparse_attention_config:
        yield "attention_config.sparse_attention_config", f"{sparse.algorithm} attention"
    if args.cache_config:
        yield "cache_config", f"the {args.cache_config.cache_backend} step cache"
    weights = args.quant_config
    if (
        non_default(weights)
        if isinstance(weights, QuantConfig)
        else any(value is not None for value in weights.values())
    ):
        yield "quant_config", "weight quantization"
    if args.vae_config.quant_conv_config:
        yield "vae_config.quant_conv_config", "VAE quantization"
    if args.runtime_lora_config:
        yield "runtime_lora_config", "LoRA"
    for key in non_default(args.parallel_config):
        if key.endswith("_size"):
            yield f"parallel_config.{key}", "running on several ranks"
    if args.cpu_offload_config.enable:
        yield "cpu_offload_config.enable", "offloading"
    if compiling.enable and "enable" in compiling.model_fields_set:
        yield "torch_compile_config.enable", "compiling"
    if args.cuda_graph_config.enable and device == "cuda":
        yield "cuda_graph_config.enable", "graph capture"
    if args.enable_layerwise_nvtx_marker:
        yield "enable_layerwise_nvtx_marker", "marking layers for a profiler"


def refuse_unbuilt(args: VisualGenArgs, device: str | None = None) -> None:
    """Without a device, refuse only what no device can run. That needs no torch, so it is instant."""
    lines = [f"{key}: not built yet: {what}" for key, what in unbuilt(args, device)]
    lines += [f"pipeline_config.{key}: unknown key; Cosmos3 takes none" for key in args.pipeline_config]
    if lines:
        raise ConfigError("\n".join(lines))


def idle_keys(args: VisualGenArgs, device: str, emulate: bool = False) -> Iterator[str]:
    """Notes on what a config that passed `refuse_unbuilt` sets to no effect."""
    attention, compiling = args.attention_config, args.torch_compile_config
    quant = attention.quant_attention_config
    if quant and (quant.qk_dtype, device, emulate) == ("int8", "cpu", False):
        yield "quant_attention_config: v_dtype and the block sizes are idle, as the CPU kernel has its own scales"
    if not quant and emulate:
        yield "emulate is idle, as the config has no quant_attention_config"
    if not quant and attention.backend != "VANILLA" and (attention.backend, device) != ("CUDNN", "cuda"):
        yield f"attention_config.backend: {attention.backend} without a recipe runs as torch's dense SDPA"
    if args.cuda_graph_config.enable:
        yield "cuda_graph_config.enable is idle on a CPU"
    if device == "cuda" and compiling.enable:
        yield "torch_compile_config: compiling, upstream's default, is not built yet, so the model runs eagerly"
    for name, reason in (
        ("parallel_config", "there is one rank"),
        ("cpu_offload_config", "offloading is off"),
        ("torch_compile_config", "compiling is off"),
    ):
        yield from (f"{name}.{key} is idle, as {reason}" for key in non_default(getattr(args, name)) if key != "enable")
