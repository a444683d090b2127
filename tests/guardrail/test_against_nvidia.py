import json
import random
import re
from collections import Counter

import pytest
import torch

import visualgen as vg
from tests.guardrail.real_nvidia import WORDNET, add_wordnet, real_blocklist, real_package
from tests.helpers import write_lists
from visualgen.guardrail.lists import load_lists
from visualgen.guardrail.nvidia import STAND_INS, NvidiaMatcher

pytestmark = pytest.mark.slow

NOUNS = re.split(" ", "lane mars slate mouse wolf box church pony desk glass lamp tile rover bus leaf woman vial ox")
NOUNS += ["cart", "star", "ant", "tooth", "zorp"]
FILLER = re.split(" ", "a the in on of red robot drives near sunset road I it's don't 3 4.5 U.S. e.g. plane line")
FILLER += ["smooth", "wide-angle"]
IRREGULAR = {
    "mouse": "mice",
    "wolf": "wolves",
    "pony": "ponies",
    "woman": "women",
    "leaf": "leaves",
    "tooth": "teeth",
    "ox": "oxen",
}
GAPS = [" "] * 14 + [", ", ". ", "-", "  ", "\n", "/", "_", " (", ") ", ": ", "; ", "é", " — ", "! ", "...", " & "]


@pytest.fixture(scope="module")
def nvidia(tmp_path_factory):
    with real_package(tmp_path_factory.mktemp("packages")) as module:
        yield module


def draw_entry(rng):
    return rng.choice(["{}"] * 5 + ["{} {}", "{}-{}", "{}{}", "{} of {}"]).format(*rng.sample(NOUNS, 2))


def vary(word, rng):
    place = rng.randrange(len(word) + 1)
    return rng.choice(
        [
            word,
            word.upper(),
            word.title(),
            IRREGULAR.get(word, word + rng.choice(["s", "es"])),
            word[:place] + rng.choice("aes'. ") + word[place:],
            word[:place] + rng.choice("xy") * 2 + word[place:],
            word[:place] + word[place + 1 :],
            word[:place] + "x" + word[place + 1 :],
            "".join(
                rng.choice(STAND_INS[c].replace("*", "")) if c in STAND_INS and rng.random() < 0.4 else c for c in word
            ),
            rng.choice(['"{}"', "'{}'", "{}'s", "{}ing", "${}", "@{}", "{}s'", "**{}**"]).format(word),
            word.replace(" ", rng.choice(["", "-", "  "])),
        ]
    )


def draw_prompt(rng, entries):
    words = [rng.choice(FILLER * 3 + NOUNS) for _ in range(rng.randint(1, 7))]
    words.insert(rng.randrange(len(words) + 1), vary(rng.choice(entries), rng))
    text = "".join(word + rng.choice(GAPS) for word in words[:-1]) + words[-1] + rng.choice(["", "."])
    return json.dumps({"scene": text, "n": 1}, separators=(",", ":")) if rng.random() < 0.25 else text


def test_verdicts_agree_with_the_real_matcher(nvidia, tmp_path):
    rng, outcomes, rules = random.Random(0), Counter(), Counter()
    add_wordnet(tmp_path)
    for _ in range(25):
        custom, exact = ([draw_entry(rng) for _ in range(4)] for _ in range(2))
        write_lists(tmp_path, custom, exact, rng.sample(NOUNS, 2))
        real, ours = real_blocklist(nvidia, tmp_path), NvidiaMatcher(load_lists(tmp_path))
        for prompt in [draw_prompt(rng, custom + exact) for _ in range(200)]:
            try:
                refused = not real.is_safe(prompt)[0]
            except IndexError:  # its own fault, which the user sees as a refusal
                refused = True
            findings = ours.find(prompt, "prompt")
            outcomes[refused, bool(findings)] += 1
            rules.update({finding.rule for finding in findings})
            if refused != bool(findings):
                print(f"{'missed' if refused else 'false alarm'}: {prompt!r} {custom} {exact} {real.whitelist_words}")
    print(f"(refused, predicted): {dict(outcomes)}; rules: {dict(rules)}; WordNet: {WORDNET.exists()}")
    assert min(outcomes[True, True], outcomes[False, False]) > 1000
    assert outcomes[True, True] + outcomes[False, False] >= 0.99 * outcomes.total()


def test_the_real_text_stage_passes_on_an_error_and_ours_refuses(nvidia, monkeypatch):
    """NVIDIA's own class around a tiny random language model, whose answer holds no verdict."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

    tokenizer = AutoTokenizer.from_pretrained(vg.checkpoint_path("pocket") / "text_tokenizer")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    model = AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=len(tokenizer), **sizes))
    monkeypatch.setattr(nvidia, "AutoModelForCausalLM", type("Models", (), {"from_pretrained": lambda name: model}))
    monkeypatch.setattr(nvidia, "AutoTokenizer", type("Tokenizers", (), {"from_pretrained": lambda name: tokenizer}))
    monkeypatch.setattr(nvidia, "RetinaFaceFilter", torch.nn.Identity)
    assert nvidia.Qwen3Guard().is_safe("a car")[0]
    with vg.VisualGen("pocket-4step", guardrail_networks=True) as engine:
        with pytest.raises(vg.GuardrailError, match="text-model stage failed"):
            engine.generate("a car")
        monkeypatch.setattr(tokenizer, "decode", lambda *ids, **options: "Safety: Unsafe")
        with pytest.raises(vg.GuardrailError, match="blocked by Qwen3Guard"):
            engine.generate("a car")
