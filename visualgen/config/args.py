"""The whole config, and the rules that span its sections."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from visualgen.config.attention import AttentionConfig
from visualgen.config.base import Bool, Section
from visualgen.config.cache import CacheDiTConfig, TeaCacheConfig
from visualgen.config.execution import (
    CompilationConfig,
    CpuOffloadConfig,
    CudaGraphConfig,
    ParallelConfig,
    TorchCompileConfig,
)
from visualgen.config.explain import explain
from visualgen.config.weights import Quantization, RuntimeLoRAConfig, VAEConfig
from visualgen.errors import ConfigError
from visualgen.files import PathLike, parse_yaml, read_text
from visualgen.hints import quote


class VisualGenArgs(Section):
    model: str = ""
    """A folder or a Hub id. Idle: the model that is named on the command line or in the call is used."""
    revision: str | None = None
    """The Hub branch, tag or commit. Idle for a folder."""
    attention_config: AttentionConfig = Field(default_factory=AttentionConfig)
    """The kernel of the denoiser's attention: dense, quantized or sparse."""
    cache_config: Annotated[TeaCacheConfig | CacheDiTConfig, Field(discriminator="cache_backend")] | None = None
    """Reuse work between steps. It is for long schedules: four steps leave little to skip."""
    quant_config: Quantization = Field(default_factory=dict)
    """The number format of the denoiser's linear layers. Empty follows the checkpoint."""
    vae_config: VAEConfig = Field(default_factory=VAEConfig)
    """The number format of the VAE."""
    runtime_lora_config: RuntimeLoRAConfig | None = None
    """A LoRA adapter, added to the weights as they load."""
    parallel_config: ParallelConfig = Field(default_factory=ParallelConfig)
    """Split one request over several processes, called ranks. On CUDA each takes a GPU."""
    cpu_offload_config: CpuOffloadConfig = Field(default_factory=CpuOffloadConfig)
    """Let the model's components take turns on the device."""
    torch_compile_config: TorchCompileConfig = Field(default_factory=TorchCompileConfig)
    """Whether torch.compile is used, and how strictly."""
    cuda_graph_config: CudaGraphConfig = Field(default_factory=CudaGraphConfig)
    """CUDA graphs, which save the cost of launching kernels."""
    compilation_config: CompilationConfig = Field(default_factory=CompilationConfig)
    """The shapes that are made once at start-up, so that the first request is not the slow one."""
    pipeline_config: dict[str, Any] = Field(default_factory=dict)
    """Settings of one model family. No family that is built has any, so every key is refused."""
    enable_layerwise_nvtx_marker: Bool = False
    """Mark each layer for torch's profiler, and on a GPU for NVIDIA's."""

    @classmethod
    def from_yaml(cls, path: PathLike, **overrides: Any) -> Self:
        """Read a config file. Each override replaces a whole top-level key."""
        try:
            document = parse_yaml(read_text(path))
            if not isinstance(document, dict | None):
                raise ValueError(f"expected `key: value` lines, but it holds {quote(document)}")
            return cls.from_dict({**(document or {}), **overrides})
        except ValueError as error:
            raise ConfigError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise ConfigError(explain(error, cls, document)) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_sections(cls, document: Any) -> Any:
        """A section whose lines are all commented out reads as null."""
        if not isinstance(document, Mapping):
            return document
        sections = {name for name in cls.model_fields if name.endswith("_config")}
        return {key: value for key, value in document.items() if value is not None or key not in sections}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        sparse, parallel, lora = (
            self.attention_config.sparse_attention_config,
            self.parallel_config,
            self.runtime_lora_config,
        )
        algorithm = sparse.algorithm if sparse else None
        if algorithm in ("vsa", "sol_attn") and parallel.key_ranks > 1:
            raise ValueError(f"{algorithm} attention cannot be combined with parallel_config.ring_size or attn2d_size")
        if algorithm == "vsa" and parallel.tp_layout == "token_sharded":
            raise ValueError("vsa attention cannot be combined with parallel_config.tp_layout token_sharded")
        if self.cuda_graph_config.enable and self.cpu_offload_config.enable:
            raise ValueError("cuda_graph_config.enable cannot be combined with cpu_offload_config.enable")
        if lora and len(set(lora.target_components)) < len(lora.target_components):
            raise ValueError("runtime_lora_config.target_components cannot name a component twice")
        if lora and dict(self.quant_config).get("quant_algo"):
            raise ValueError("runtime_lora_config cannot be combined with quant_config.quant_algo")
        return self


ConfigLike = VisualGenArgs | Mapping[str, Any] | PathLike | None


def load_config(config: ConfigLike) -> VisualGenArgs:
    """A checked copy, so that later changes to the caller's object do not reach a running engine."""
    if isinstance(config, VisualGenArgs):
        return VisualGenArgs.from_dict(changed_keys(config))
    if config is None or isinstance(config, Mapping):
        return VisualGenArgs.from_dict(config or {})
    return VisualGenArgs.from_yaml(config)


def changed_keys(section: Section) -> dict[str, Any]:
    """What was set, at any depth: pydantic's `exclude_unset` misses `args.section.key = value`."""
    keys = {}
    for name, value in section:
        inner = changed_keys(value) if isinstance(value, Section) else None
        if inner or name in section.model_fields_set:
            keys[name] = value if inner is None else inner
    return keys
