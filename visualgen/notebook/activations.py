"""What a model really hands to attention."""

from typing import TYPE_CHECKING, Any, NamedTuple

from visualgen.errors import ConfigError
from visualgen.request.params import VisualGenParams

if TYPE_CHECKING:
    from torch import Tensor

    from visualgen.engine import VisualGen
    from visualgen.models.pipeline import Pipeline


class AttentionCall(NamedTuple):
    """Each is (batch, heads, tokens, channels)."""

    q: "Tensor"
    k: "Tensor"
    v: "Tensor"


def pipeline_of(engine: "VisualGen") -> "Pipeline":
    from visualgen.engine.runner import Runner

    if not isinstance(runner := engine._running(), Runner):
        raise ConfigError("a model on several ranks is in other processes, and cannot be watched from this one")
    return runner.pipeline


def record_attention(engine: "VisualGen", prompt: str, params: VisualGenParams) -> list[AttentionCall]:
    """(q, k, v) of each layer in each step, as float32 on the CPU. Only the first KV head and its queries are kept."""
    pipeline = pipeline_of(engine)
    attention = pipeline.attention
    calls = []

    def record(q: "Tensor", k: "Tensor", v: "Tensor", **options: Any) -> "Tensor":
        first_head = (x[:, : x.shape[1] // k.shape[1]] for x in (q, k, v))
        calls.append(AttentionCall(*(x.float().cpu() for x in first_head)))
        return attention(q, k, v, **options)

    pipeline.attention = record
    try:
        engine.generate(prompt, params)
    finally:
        pipeline.attention = attention
    return calls
