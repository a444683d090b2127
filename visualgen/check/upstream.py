"""What trtllm-serve 1.4.0rc1 would do with a config, on Cosmos3. These rules come from its source, not from runs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from visualgen.config import AttentionConfig, QuantAttentionConfig, VisualGenArgs
from visualgen.config.quantization import read_group
from visualgen.execution.devices import Gpu
from visualgen.execution.rules import non_default

EFFECTIVE, IDLE, REFUSED, UNKNOWN = "effective", "accepted but idle", "refused", "could not tell"
NEVER = "idle or refused"
BLACKWELL = (100, 103)
SWAPPED = "Cosmos3's generator swaps TRTLLM for VANILLA"
COMPONENTS = ("reasoner", "generator", "vae", "text_guardrail", "video_guardrail")
LEAST_SM = {"FP8": 89, "FP8_PER_CHANNEL_PER_TOKEN": 89, "FP8_BLOCK_SCALES": 90, "NVFP4": 100}
NOISE_REPORTED = (
    "it is accepted, but users report that dynamic FP8_BLOCK_SCALES gives noise there, with no error. "
    "Look at a first result, or use FP8, or the checkpoint's `revision: fp8`"
)
UNDOCUMENTED = ("W4A16_AWQ", "W4A8_AWQ", "W8A8_SQ_PER_CHANNEL")


class Verdict(NamedTuple):
    key: str
    outcome: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.key}: {self.outcome} on trtllm-serve" + (f": {self.reason}" if self.reason else "")


def recipe_needs(backend: str, quant: QuantAttentionConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The SM versions and the head sizes that a valid recipe runs on. Empty means any."""
    if backend == "TRTLLM":
        return ((90,) if quant.q_block_size == 2 else (100,) if quant.qk_dtype == "int8" else BLACKWELL), ()
    if backend == "CUDNN":
        return BLACKWELL, (32, 64, 96, 128)
    if quant.v_dtype == "nvfp4":
        return (120, 121), (64, 128)
    return ((*BLACKWELL, 107) if backend == "CUTEDSL" else BLACKWELL), (128,) * (quant.qk_dtype in ("mxfp8", "nvfp4"))


def judge_recipe(backend: str, quant: QuantAttentionConfig, gpu: Gpu, head_size: int) -> tuple[str, str]:
    versions, head_sizes = recipe_needs(backend, quant)
    if gpu.sm not in versions:
        return REFUSED, f"this recipe needs {' or '.join(f'sm_{sm}' for sm in versions)}, not sm_{gpu.sm}"
    if head_sizes and head_size not in head_sizes:
        return REFUSED, f"this recipe needs a head size in {list(head_sizes)}, not {head_size}"
    if quant.v_dtype == "nvfp4":
        return REFUSED, "this recipe needs self-attention with equal head counts, which Cosmos3 does not have"
    return (IDLE, SWAPPED) if backend == "TRTLLM" else (EFFECTIVE, "")


def judge_sparsity(attention: AttentionConfig, transformer: dict[str, Any]) -> tuple[str, str]:
    sparse = attention.sparse_attention_config
    assert sparse
    calibrated = "sparse_attention_config" in transformer
    if sparse.algorithm != "skip_softmax":
        reason = f"{sparse.algorithm} cannot run on grouped heads with text keys"
        return (IDLE, SWAPPED) if attention.backend == "TRTLLM" else (NEVER, reason)
    factor = sparse.threshold_scale_factor
    if factor is None and sparse.target_sparsity is not None and not calibrated:
        return REFUSED, "target_sparsity needs a calibration formula in the checkpoint"
    if attention.backend == "TRTLLM":
        return IDLE, SWAPPED
    if sparse.disabled_until_timestep == 0 or (not calibrated if factor is None else factor <= 0):
        return IDLE, "with no positive threshold, or a cutoff of 0, attention stays dense"
    return (UNKNOWN, "it depends on the checkpoint's calibration") if factor is None else (EFFECTIVE, "")


def judge_attention(attention: AttentionConfig, gpu: Gpu, transformer: dict[str, Any]) -> Iterator[Verdict]:
    backend, quant = attention.backend, attention.quant_attention_config
    if quant:
        yield Verdict(
            "attention_config.quant_attention_config", *judge_recipe(backend, quant, gpu, transformer["head_dim"])
        )
    elif backend == "TRTLLM":
        yield Verdict("attention_config.backend", IDLE, SWAPPED)
    elif backend != "VANILLA":
        outcome = (
            (EFFECTIVE, "")
            if gpu.sm in BLACKWELL
            else (UNKNOWN, f"dense {backend} is known to run only on sm_100 and sm_103")
        )
        yield Verdict("attention_config.backend", *outcome)
    if attention.sparse_attention_config:
        yield Verdict("attention_config.sparse_attention_config", *judge_sparsity(attention, transformer))


def is_dynamic(weights: dict[str, Any]) -> bool:
    """Whether the weights are quantized as they load. Settings that make no sense count as the default, which is so."""
    try:
        return bool(read_group(weights)[0])
    except ValueError:
        return True


def judge_weights(args: VisualGenArgs, gpu: Gpu) -> Iterator[Verdict]:
    weights = dict(args.quant_config)
    algorithm = weights.get("quant_algo")
    if args.revision == "fp8" and gpu.sm < LEAST_SM["FP8"]:
        yield Verdict("revision", UNKNOWN, f"sm_{gpu.sm} has no FP8 arithmetic")
    if algorithm in UNDOCUMENTED:
        yield Verdict("quant_config.quant_algo", UNKNOWN, f"{algorithm} parses, but is undocumented")
    elif isinstance(algorithm, str) and algorithm in LEAST_SM:
        if gpu.sm < LEAST_SM[algorithm]:
            yield Verdict("quant_config.quant_algo", UNKNOWN, f"sm_{gpu.sm} has no {algorithm} arithmetic")
        elif algorithm == "FP8_BLOCK_SCALES" and is_dynamic(weights):
            yield Verdict("quant_config.quant_algo", UNKNOWN, NOISE_REPORTED)
        else:
            yield Verdict("quant_config.quant_algo", EFFECTIVE)
    elif algorithm:
        yield Verdict("quant_config.quant_algo", REFUSED, f"it takes only {', '.join(LEAST_SM)}")
    read = (
        {"quant_algo", "ignore", "config_groups", *["dynamic"] * ("config_groups" not in weights)}
        if algorithm
        else {"quant_algo"}
    )
    yield from (
        Verdict(f"quant_config.{key}", IDLE, "the key is dropped in silence") for key in weights if key not in read
    )
    if vae := dict(args.vae_config.quant_conv_config or {}):
        works = (
            gpu.sm in BLACKWELL and vae.get("quant_algo") == "NVFP4" and ("dynamic" in vae) != ("config_groups" in vae)
        )
        rule = "it takes only NVFP4, on sm_100 or sm_103, with one of dynamic and config_groups"
        yield Verdict("vae_config.quant_conv_config", *((EFFECTIVE, "") if works else (REFUSED, rule)))
    if args.runtime_lora_config:
        yield Verdict("runtime_lora_config", UNKNOWN, "it depends on the adapter's tensors")


def judge_ranks(args: VisualGenArgs, kv_heads: int, distilled: bool) -> Iterator[Verdict]:
    parallel, backend = args.parallel_config, args.attention_config.backend
    ulysses = parallel.ulysses_size
    needs_lse = backend not in ("FA4", "CUTEDSL") and "it needs a backend that returns the log-sum-exp, such as FA4"
    not_cutedsl = backend == "CUTEDSL" and "Cosmos3 cannot combine it with CUTEDSL"
    refusals = {
        "ulysses_size": not_cutedsl or (kv_heads % ulysses and f"it must divide the {kv_heads} KV heads"),
        "tp_size": kv_heads // ulysses < parallel.tp_size and f"the {kv_heads} KV heads are too few for it",
        "ring_size": needs_lse,
        "attn2d_size": needs_lse or not_cutedsl,
        "tp_layout": parallel.tp_layout == "token_sharded" and "token_sharded is for Wan only",
        "parallel_vae_size": parallel.ranks // parallel.cfg_size < parallel.parallel_vae_size < parallel.ranks
        and "its ranks must lie in one CFG group, or be all of them",
    }
    for key in non_default(parallel):
        if reason := refusals.get(key):
            yield Verdict(f"parallel_config.{key}", REFUSED, str(reason))
        elif key == "cfg_size" and distilled:
            yield Verdict("parallel_config.cfg_size", NEVER, "a distilled model has no negative pass to hand out")
        else:
            yield Verdict(f"parallel_config.{key}", EFFECTIVE)
    if args.revision == "fp8" and parallel.ranks > 1:
        yield Verdict("revision", REFUSED, "the FP8 checkpoints run on one GPU only")


def judge_config(args: VisualGenArgs, gpu: Gpu, transformer: dict[str, Any], distilled: bool) -> Iterator[Verdict]:
    """A verdict for each key that asks for more than the default. Compiling and warm-up always work."""
    yield from judge_attention(args.attention_config, gpu, transformer)
    yield from judge_weights(args, gpu)
    yield from judge_ranks(args, transformer["num_key_value_heads"], distilled)
    if args.cache_config:
        yield Verdict("cache_config", NEVER, "Cosmos3 supports neither step cache")
    offload = args.cpu_offload_config
    named = [name for stage in offload.stages or [] for name in ([stage] if isinstance(stage, str) else stage)]
    if offload.enable:
        known = set(named) <= set(COMPONENTS)
        yield Verdict(
            "cpu_offload_config",
            *((EFFECTIVE, "") if known else (REFUSED, f"the components are {', '.join(COMPONENTS)}")),
        )
    elif named:
        yield Verdict("cpu_offload_config.stages", IDLE, "enable is false")
    yield from (Verdict(f"pipeline_config.{key}", REFUSED, "Cosmos3 takes no key here") for key in args.pipeline_config)
