"""`vg.Upsampler`. It checks its arguments before it imports torch or loads the language model."""

import logging
import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from visualgen.errors import RequestError, quote
from visualgen.files import PathLike, compact
from visualgen.guardrail.policy import make_policy
from visualgen.request.prompt_files import read_text_only
from visualgen.request.prompts import as_object, looks_like_json, request_body_in
from visualgen.request.refusals import text_problems
from visualgen.request.setups.common import refuse
from visualgen.upsample.layout import CAPTION_KEYS, DEFAULT_SECONDS, expand
from visualgen.upsample.leaves import LeafWriter
from visualgen.upsample.revise import revise

if TYPE_CHECKING:
    from visualgen.upsample.decoder import DecodeStep
    from visualgen.upsample.model import LanguageModel

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_CHARACTERS = 2_000


class Upsampler:
    """Writes Cosmos3 prompts with a causal language model, a Hub id or a folder, which loads on first use."""

    def __init__(
        self, model: PathLike = DEFAULT_MODEL, *, device: str | None = None, blocklist: PathLike | None = None
    ) -> None:
        self._name = model
        self._device = device
        self._policy = make_policy("on", blocklist, networks=False)
        self._steps: list[DecodeStep] | None = None  # notebook.record_drafts sets this to a list, which `write` fills

    @cached_property
    def _model(self) -> "LanguageModel":
        from visualgen.upsample.model import LanguageModel

        return LanguageModel(self._name, self._device)

    def write(
        self,
        text: str,
        *,
        source: PathLike | dict[str, Any] | None = None,
        layout: Literal["image", "video"] | None = None,
        seconds: int | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> dict[str, Any]:
        """Write a whole prompt about `text` or, given `source` (a prompt or its file), change that as `text` says.

        The model writes the prompt's pieces of prose, its leaves, in a few rounds. `on_progress` gets how many leaves
        of this round are finished, and how many it has.
        """
        check_text(text)
        check_options(source is not None, layout, seconds, temperature, seed)
        text = text.strip()
        original = None if source is None else read_source(source)
        self._screen(text)
        if original:
            self._screen(compact(original))

        from visualgen.upsample.decoder import SpeculativeDecoder

        def on_step(step: "DecodeStep") -> None:
            if self._steps is not None:
                self._steps.append(step)
            if on_progress:
                on_progress(step.finished, step.total)

        decoder = SpeculativeDecoder(self._model.network, self._model.make_drafter(), on_step=on_step)
        writer = LeafWriter(self._model, decoder, self._policy.guardrail, temperature, seed or 0)
        if original:
            prompt = revise(writer, text, original)
        else:
            prompt = expand(writer, text, layout or "video", seconds or DEFAULT_SECONDS)
        self._screen(compact(prompt))
        return prompt

    def _screen(self, prompt: str) -> None:
        """Raise GuardrailError if the word lists block this text."""
        if self._policy.guardrail:
            self._policy.screen(prompt, None)


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError("the text must be a string; to revise a prompt, pass it as source")
    if not any(character.isalnum() for character in text):
        raise RequestError("the text has no words: say what to show, or what to change")
    if looks_like_json(text):
        raise RequestError("the text is already a JSON prompt: to revise it, pass it as source (--from)")
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    refuse(list(text_problems(text=text)))


def check_options(
    revising: bool, layout: str | None, seconds: int | None, temperature: float, seed: int | None
) -> None:
    """Raise RequestError for an option that is out of range, or that the others would leave without effect."""
    if revising and (layout is not None or seconds is not None):
        raise RequestError("a revision keeps the layout and the times of its source: drop layout and seconds")
    if layout is not None and layout not in CAPTION_KEYS:
        raise RequestError(f"the layout must be image or video (got {quote(layout)})")
    if seconds is not None and layout == "image":
        raise RequestError("an image has no length: drop seconds")
    if seconds is not None and not (isinstance(seconds, int) and seconds > 0):
        raise RequestError(f"seconds must be a whole number from 1 (got {quote(seconds)})")
    if not 0 <= temperature < math.inf:
        raise RequestError(f"the temperature must be a number from 0 (got {quote(temperature)})")
    if seed is not None and not (isinstance(seed, int) and seed >= 0):
        raise RequestError(f"the seed must be a whole number from 0 (got {quote(seed)})")
    if seed is not None and not temperature:
        raise RequestError("at temperature 0 every seed gives the same text: set a temperature, such as 0.7")


def read_source(source: PathLike | dict[str, Any]) -> dict[str, Any]:
    """Read the prompt to revise from a dict or a file, and refuse anything but a JSON prompt."""
    if isinstance(source, str) and looks_like_json(source):
        raise RequestError("the source must be a dict or a file's path, not JSON text")
    if isinstance(source, dict):
        text = compact(source)
    else:
        text, warnings = read_text_only(source)
        for warning in warnings:
            log.warning("%s", warning)
    refuse(list(text_problems(source=text)))
    if request_body_in(text):
        raise RequestError("the source is a whole request: pass its file, or the JSON prompt inside it")
    try:
        document = as_object(text)
    except ValueError as error:
        raise RequestError(f"the source's prompt: {error}") from None
    if not document:
        raise RequestError("the source is empty or plain text: only a JSON prompt can be revised, so upsample it first")
    return document
