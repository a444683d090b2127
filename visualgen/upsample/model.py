"""Loads a causal language model from the Hub or a folder, sets it up for our decoder, and tokenizes text for it."""

import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from visualgen.checkpoint.locate import download, is_hub_id
from visualgen.device import choose_device
from visualgen.errors import CheckpointError, excerpt, quote
from visualgen.files import PathLike
from visualgen.request.service import asked_device
from visualgen.upsample.batch import DecodeRequest
from visualgen.upsample.decoder import SpeculativeDecoder
from visualgen.upsample.drafts import NgramDrafter
from visualgen.upsample.kv_cache import TREE_ATTENTION

PLAIN_CHAT_TEMPLATE = (  # for a model that was not tuned to chat
    "{% for turn in messages %}{{ turn.role | capitalize }}:\n{{ turn.content }}\n\n{% endfor %}Assistant:\n"
)
FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model", "model*.safetensors"]
QUESTION_MARKER = "@@question@@"
DRAFTER_EXAMPLES = Path(__file__).with_name("examples.txt")  # the prose of our example prompts
SUPPORTED_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
UNLIMITED_CONTEXT = 1 << 20

FewShot = tuple[tuple[str, str], ...]  # questions, each with its answer, that the model reads before the real one


class LanguageModel:
    def __init__(self, model: PathLike, device: str | None = None) -> None:
        device = choose_device(asked_device(device))
        folder = find_folder(model)
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.network = load_network(folder, device)
        except Exception as error:  # transformers, safetensors and tokenizers share no base class
            reason = " ".join(str(error).split())[:300]
            raise CheckpointError(f"cannot run {model} as a causal language model: {reason}") from error
        self.eos_tokens = find_eos_tokens(self.network, self.tokenizer)
        self.context_length = find_context_length(self.network)
        self._templates: dict[FewShot, tuple[list[int], list[int]]] = {}

    def encode(self, text: str) -> list[int]:
        """Tokenize text. It stays text, even where it spells one of the model's control tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def decode_output(self, prompt: Sequence[int], output: Sequence[int]) -> str:
        """Decode the text that `output` adds to a prompt. Alone, it would lose its first space with some tokenizers."""
        prompt_end = prompt[-4:]
        before = self.decode(prompt_end)
        after = self.decode([*prompt_end, *output])
        unchanged = os.path.commonprefix([before, after])  # noqa: RUF071
        return after[len(unchanged) :]

    def first_tokens(self, words: Iterable[str]) -> list[int]:
        """List the tokens with which these words begin, after a space or not, with a capital or not."""
        firsts: set[int] = set()
        for word in words:
            for spelling in (word, f" {word}", word.capitalize(), f" {word.capitalize()}"):
                visible = [token for token in self.encode(spelling) if self.decode([token]).strip()]
                if visible:
                    firsts.add(visible[0])
        return sorted(firsts)

    def encode_chat(self, examples: FewShot, question: str, opening: str) -> list[int]:
        """Tokenize a chat: the examples, then the question, then the opening words of its answer."""
        if examples not in self._templates:
            self._templates[examples] = self._encode_template(examples)
        before, after = self._templates[examples]
        return before + self.encode(question) + after + self.encode(opening)

    def make_drafter(self) -> NgramDrafter:
        lines = DRAFTER_EXAMPLES.read_text(encoding="utf-8").splitlines()
        return NgramDrafter(self.encode(line) for line in lines)

    def _encode_template(self, examples: FewShot) -> tuple[list[int], list[int]]:
        """Tokenize what a chat has before and after its question. Only these parts may hold control tokens."""
        turns = []
        for question, answer in examples:
            turns.append({"role": "user", "content": question})
            turns.append({"role": "assistant", "content": answer})
        turns.append({"role": "user", "content": QUESTION_MARKER})
        chat = self.tokenizer.apply_chat_template(
            turns,
            chat_template=None if self.tokenizer.chat_template else PLAIN_CHAT_TEMPLATE,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        before, after = chat.split(QUESTION_MARKER)
        return (
            self.tokenizer.encode(before, add_special_tokens=False),
            self.tokenizer.encode(after, add_special_tokens=False),
        )


def find_folder(model: PathLike) -> Path:
    """Find the model's folder, after downloading it if `model` is a Hub id."""
    folder = Path(model).expanduser().absolute()
    if is_hub_id(model):
        return download(str(model), None, FILES)
    if not (folder / "config.json").is_file():
        raise CheckpointError(
            f"{quote(str(model))} is not a language model: there is no {excerpt(folder / 'config.json')}, "
            "and it is not a Hub id (owner/name)"
        )
    return folder


def find_eos_tokens(network: Any, tokenizer: Any) -> set[int]:
    configured = network.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return {token for token in [*configured, tokenizer.eos_token_id] if token is not None}


def find_context_length(network: Any) -> int:
    """Find the most tokens that a sequence may have. Our attention has no sliding window, so each must fit in one."""
    config = network.config.get_text_config()
    length = UNLIMITED_CONTEXT
    for name in ("max_position_embeddings", "sliding_window", "attention_chunk_size"):
        limit = getattr(config, name, None)
        if limit:
            length = min(length, limit)
    return length


def load_network(folder: Path, device: str) -> Any:
    """Load the weights, and switch the network to tree attention. Raise if it cannot run with that."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    network, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=device, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:  # transformers would fill them with noise
        raise ValueError(f"its weights lack {min(report['missing_keys'])}")
    layer_types = getattr(network.config.get_text_config(), "layer_types", None) or []
    for layer_type in layer_types:
        if layer_type not in SUPPORTED_LAYERS:
            raise ValueError(f"its {layer_type} layers cannot check a tree of drafts")
    if device == "cpu":
        pack_linears(network)
    use_tree_attention(network)
    return network


@torch.inference_mode()
def use_tree_attention(network: Any) -> None:
    """Switch a network to our attention. Raise if that changes its logits, as it would only write worse text."""
    tokens = list(range(10, 22))
    stock_output = network(torch.tensor([tokens], device=network.device), use_cache=False)
    wanted = stock_output.logits[0, -1].float()

    network.set_attn_implementation(TREE_ATTENTION)
    outputs = []
    # The last request reads most of its prompt from the KV cache, and the rest in one pass with another request.
    requests = [DecodeRequest([*tokens[:-2], 7, 8, 9], max_tokens=1), DecodeRequest(tokens, max_tokens=1)]
    with network.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        SpeculativeDecoder(network)(requests)
    found = outputs[-1].logits[0, -1].float()

    tolerance = 1e-3 if network.dtype == torch.float32 else 0.1
    if not (found - wanted).norm() <= tolerance * wanted.norm():  # NaN fails too
        raise ValueError("its logits change when requests share a pass, so this architecture is not supported")


class PackedLinear(nn.Module):
    """A linear layer whose weights are laid out once for oneDNN.

    On a CPU, torch's own layer repacks its weights at every call with more than one row, so that verifying two tokens
    can cost twice as much as one.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 16)  # the usual number of rows
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def pack_linears(module: nn.Module) -> None:
    """Replace the linear layers of a float32 model on a CPU, in place. Machines other than x86 keep torch's own."""
    if platform.machine() not in ("x86_64", "AMD64") or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)
