import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.upsample.plain import tiny_network
from visualgen.upsample.model import DRAFTER_EXAMPLES, LanguageModel


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama that writes gibberish, with a tokenizer for any text."""
    folder = tmp_path_factory.mktemp("tiny")
    pieces = ByteLevelBPETokenizer()
    pieces.train([str(DRAFTER_EXAMPLES)], vocab_size=512, special_tokens=["<end>"], show_progress=False)
    pieces.save(str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<end>").save_pretrained(folder)
    tiny_network("llama", vocab_size=512, eos_token_id=0).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return LanguageModel(tiny_folder, "cpu")


@pytest.fixture(scope="session")
def stock(tiny_folder):
    return AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32)
