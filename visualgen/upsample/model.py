"""A causal language model from the Hub or a folder, set up for our decoder, and its chat format."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from visualgen.checkpoint.locate import download, is_hub_id
from visualgen.errors import CheckpointError, quote
from visualgen.files import PathLike
from visualgen.models.device import choose_device
from visualgen.request.service import asked_device
from visualgen.upsample.cache import ATTENTION
from visualgen.upsample.decoder import Decoder
from visualgen.upsample.drafts import NgramDrafter
from visualgen.upsample.leaves import Examples
from visualgen.upsample.linear import pack_linears
from visualgen.upsample.request import Request

PLAIN_CHAT = (  # for a model that was not tuned to chat
    "{% for turn in messages %}{{ turn.role | capitalize }}:\n{{ turn.content }}\n\n{% endfor %}Assistant:\n"
)
FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model", "model*.safetensors"]
HOLE = "@@question@@"
EXAMPLES = Path(__file__).with_name("examples.txt")  # leaves of our example prompts, for the drafter


class LanguageModel:
    def __init__(self, model: PathLike, device: str | None = None) -> None:
        device, folder = choose_device(asked_device(device)), find_folder(model)
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.network = load_network(folder, device)
        except Exception as error:  # transformers, safetensors and tokenizers share no base class
            reason = " ".join(str(error).split())[:300]
            raise CheckpointError(f"cannot run {model} as a causal language model: {reason}") from error
        self._frames: dict[Examples, list[list[int]]] = {}
        ends = self.network.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}
        # Within its window, a sliding layer is an ordinary one.
        config = self.network.config.get_text_config()
        limits = ("max_position_embeddings", "sliding_window", "attention_chunk_size")
        self.context = min(getattr(config, name, None) or 1 << 20 for name in limits)

    def encode(self, text: str) -> list[int]:
        """Text stays text, even where it spells one of the model's control tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def first_tokens(self, words: Iterable[str]) -> list[int]:
        """The tokens with which these words begin, after a space or not, with a capital or not."""
        spellings = {space + form for word in words for form in (word, word.capitalize()) for space in ("", " ")}
        firsts: set[int] = set()
        for spelling in spellings:
            visible = [token for token in self.encode(spelling) if self.decode([token]).strip()]
            firsts.update(visible[:1])
        return sorted(firsts)

    def read_on(self, prompt: Sequence[int], written: Sequence[int]) -> str:
        """The text that `written` adds. Decoded alone, it would lose its first space with some tokenizers."""
        before, after = self.decode(prompt[-4:]), self.decode([*prompt[-4:], *written])
        return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071

    def chat(self, examples: Examples, question: str, lead: str) -> list[int]:
        """The example exchanges, then the question, then the first words of its answer."""
        if examples not in self._frames:
            self._frames[examples] = self._frame(examples)
        before, after = self._frames[examples]
        return before + self.encode(question) + after + self.encode(lead)

    def _frame(self, examples: Examples) -> list[list[int]]:
        """The tokens before and after a question."""
        texts = [*(text for exchange in examples for text in exchange), HOLE]
        turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        frame = self.tokenizer.apply_chat_template(
            turns,
            chat_template=None if self.tokenizer.chat_template else PLAIN_CHAT,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        return [self.tokenizer.encode(part, add_special_tokens=False) for part in frame.split(HOLE)]

    def drafter(self) -> NgramDrafter:
        return NgramDrafter(map(self.encode, EXAMPLES.read_text(encoding="utf-8").splitlines()))


def find_folder(model: PathLike) -> Path:
    folder = Path(model).expanduser().absolute()
    if is_hub_id(model):
        return download(str(model), None, FILES)
    if not (folder / "config.json").is_file():
        raise CheckpointError(
            f"{quote(str(model))} is not a language model: there is no {folder / 'config.json'}, "
            "and it is not a Hub id (owner/name)"
        )
    return folder


def load_network(folder: Path, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    network, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=device, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:  # transformers would fill them with noise
        raise ValueError(f"its weights lack {min(report['missing_keys'])}")
    kinds = set(getattr(network.config.get_text_config(), "layer_types", None) or ())
    if others := [kind for kind in kinds if not re.fullmatch("(full|sliding|chunked)_attention", kind)]:
        raise ValueError(f"its {others[0]} layers cannot check a tree of drafts")
    if device == "cpu":
        pack_linears(network)
    use_pool(network)
    return network


@torch.inference_mode()
def use_pool(network: Any) -> None:
    """Switches to our attention, and refuses a model that it does not suit, as that one would only write worse text."""
    tokens = list(range(10, 22))
    wanted = network(torch.tensor([tokens], device=network.device), use_cache=False).logits[0, -1].float()
    network.set_attn_implementation(ATTENTION)
    seen = []
    hook = network.register_forward_hook(lambda module, inputs, output: seen.append(output.logits[0, -1].float()))
    # The last request reads most of its prompt from the pool, and the rest beside a stranger.
    Decoder(network)([Request([*tokens[:-2], 7, 8, 9], 1), Request(tokens, 1)])
    hook.remove()
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.1
    if not (seen[-1] - wanted).norm() <= tolerance * wanted.norm():
        raise ValueError("its logits change when requests share a pass, so this architecture is not supported")
