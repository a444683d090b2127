import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.upsample.plain import tiny_network
from visualgen.upsample.model import EXAMPLES, LanguageModel


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama that writes gibberish, with a tokenizer for any text."""
    folder, pieces = tmp_path_factory.mktemp("tiny"), ByteLevelBPETokenizer()
    pieces.train([str(EXAMPLES)], vocab_size=512, special_tokens=["<end>"], show_progress=False)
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
