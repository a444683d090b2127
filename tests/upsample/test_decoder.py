"""The decoder writes what plain decoding writes, whatever is drafted and batched."""

import copy
import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.upsample.plain import generate, tiny_network
from visualgen.errors import GenerationError
from visualgen.upsample.batch import DecodeRequest, Draft
from visualgen.upsample.decoder import SpeculativeDecoder
from visualgen.upsample.drafts import NgramDrafter
from visualgen.upsample.model import use_tree_attention


class Tipster:
    """Knows the answers, and hides the start of the right one among paths that go wrong at random places."""

    def __init__(self, answers):
        self.answers = answers
        self.rng = random.Random(0)

    def propose(self, request, output, max_paths, max_depth, min_probability):
        right = self.answers[request][len(output) :][:max_depth]
        return [[Draft(token if self.rng.random() < 0.6 else 1, 0.5) for token in right] for _ in range(max_paths)]


class Fixed:
    def __init__(self, *paths):
        self.paths = paths

    def propose(self, request, output, max_paths, max_depth, min_probability):
        return [[Draft(token, 0.5) for token in path[:max_depth]] for path in self.paths]


def make_requests(count, **options):
    rng = random.Random(0)
    prompts = [[5, 6, 7, *rng.choices(range(1, 64), k=rng.randint(1, 30))] for _ in range(count)]
    return [
        DecodeRequest(prompt, rng.randint(1, 32), lambda written: written[-1] % 50 == 0, seed=seed, **options)
        for seed, prompt in enumerate(prompts)
    ]


def with_tree_attention(network):
    ours = copy.deepcopy(network)
    use_tree_attention(ours)
    return ours


@pytest.fixture(scope="module")
def greedy(stock):
    return {request: generate(stock, request) for request in make_requests(20)}


@pytest.mark.parametrize("max_sequences", [1, 3, 20])
def test_greedy_equals_plain_greedy_on_20_prompts(tiny, greedy, max_sequences):
    steps = []
    decoder = SpeculativeDecoder(tiny.network, Tipster(greedy), max_sequences, on_step=steps.append)
    assert decoder(list(greedy)) == list(greedy.values())
    accepted = [nodes for step in steps for nodes in step.accepted]
    assert max(map(len, accepted)) > 4 and max(map(max, accepted)) > 32, "long runs, and late branches, were taken"
    mixed = any(0 < step.batch.num_prefills < len(step.batch.sequence_ids) for step in steps)
    assert mixed == (max_sequences > 1)


def test_so_it_does_without_drafts_and_with_ngrams(tiny, greedy):
    assert SpeculativeDecoder(tiny.network)(list(greedy)) == list(greedy.values())
    decoder = SpeculativeDecoder(tiny.network, NgramDrafter(greedy.values()))
    assert [decoder([request])[0] for request in greedy] == list(greedy.values())


def test_banned_tokens_stay_out_even_when_they_are_drafted(tiny, stock, greedy):
    free = dict(itertools.islice(greedy.items(), 6))
    requests = [replace(request, banned=answer[2:4]) for request, answer in free.items()]
    wanted = [generate(stock, request) for request in requests]
    assert sum(mine != other for mine, other in zip(wanted, free.values(), strict=True)) > 2
    for drafted_answers in (wanted, free.values()):
        assert (
            SpeculativeDecoder(tiny.network, Tipster(dict(zip(requests, drafted_answers, strict=True))), 4)(requests)
            == wanted
        )


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma3_text"])
def test_other_architectures(family):
    network = tiny_network(family)
    wanted = {request: generate(network, request) for request in make_requests(3)}
    assert SpeculativeDecoder(with_tree_attention(network), Tipster(wanted))(list(wanted)) == list(wanted.values())


def test_a_seed_gives_one_text_whatever_is_drafted_or_batched(tiny):
    requests = make_requests(6, temperature=0.8)
    plain = {request: SpeculativeDecoder(tiny.network)([request])[0] for request in requests}
    assert SpeculativeDecoder(tiny.network, Tipster(plain), 4)(requests) == list(plain.values())
    assert SpeculativeDecoder(tiny.network)(make_requests(6)) != list(plain.values())


def chi_square_p(counts, chances):
    expected = chances.double() * sum(counts)
    statistic = ((torch.tensor(counts) - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2).double(), statistic / 2).item()


@pytest.mark.parametrize("count", [3_000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_sampling_with_drafts_keeps_the_distribution(count):
    """All 81 texts of 4 tokens, against their exact chances under the stock model."""
    network = tiny_network("llama", vocab_size=3, initializer_range=0.1)
    prompt = [0, 1]
    texts = list(itertools.product(range(3), repeat=4))
    with torch.no_grad():
        logits = network(torch.tensor([[*prompt, *text] for text in texts])).logits[:, 1:-1]

    def chances(temperature):
        return (logits / temperature).softmax(-1).gather(2, torch.tensor(texts)[..., None]).prod(1)[:, 0]

    network.set_attn_implementation("visualgen_tree")
    steps = []
    decoder = SpeculativeDecoder(
        network, Fixed([0, 1], [0, 2], [1, 1]), max_sequences=32, max_depth=2, on_step=steps.append
    )
    seen = Counter(map(tuple, decoder([DecodeRequest(prompt, 4, temperature=1.5, seed=seed) for seed in range(count)])))
    counts = [seen[text] for text in texts]
    drafts = sum(len(nodes) - 1 for step in steps for nodes in step.accepted)
    print(f"p = {chi_square_p(counts, chances(1.5)):.2f}, with {drafts} drafts accepted")
    assert drafts > count / 2 and chances(1.5).min() * count > 5
    assert chi_square_p(counts, chances(1.5)) > 0.01
    assert chi_square_p(counts, chances(1.0)) < 1e-6, "the test can tell"


def test_nan_is_an_error_and_not_text():
    network = with_tree_attention(tiny_network("llama"))
    network.lm_head.weight.data[3] = torch.nan
    with pytest.raises(GenerationError, match="NaN"):
        SpeculativeDecoder(network)([DecodeRequest([1, 2], 3)])


def drafted(paths):
    return [[draft.token for draft in path] for path in paths]


def test_ngrams_come_from_the_source_the_prompt_the_answer_and_the_examples():
    def propose(request, written, examples=()):
        return drafted(NgramDrafter(examples).propose(request, written, 4, 2, 0.01))

    assert propose(DecodeRequest([0], 9, source=[1, 2, 3, 4]), [1]) == [[2, 3]]
    assert propose(DecodeRequest([0, 1, 2, 3, 4], 9), [1, 2]) == [[3, 4]]
    assert propose(DecodeRequest([0], 9), [1, 2, 3, 4, 1, 2]) == [[3, 4]]
    assert sorted(propose(DecodeRequest([0], 9), [1], [[1, 2, 3], [1, 2, 4]])) == [[2, 3], [2, 4]]


def test_a_tree_with_room_for_few_paths_keeps_the_likeliest():
    drafter = NgramDrafter([[1, 2, 9]] + [[1, 3, 9]] * 3 + [[1, 4, 9]] * 2)
    assert drafted(drafter.propose(DecodeRequest([0], 9), [1], 2, 2, 0.001)) == [[3, 9], [4, 9]]


def test_the_drafter_stops_where_it_does_not_pay():
    drafter = NgramDrafter()
    rng = random.Random(0)
    sizes = []
    for _ in range(40):
        request = DecodeRequest(rng.choices(range(50), k=50), 40)
        text = rng.choices(range(50), k=40)
        sizes.append(sum(len(path) for n in range(1, 40) for path in drafter.propose(request, text[:n], 4, 16, 0.1)))
    assert sum(sizes[20:]) < 0.05 * 20 * 40
