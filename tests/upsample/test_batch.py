"""Trees and packing, against TensorRT-LLM's layout and against plain loops."""

import math

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from visualgen.upsample.batch import PAD, DecodeRequest, DecodeSequence, Draft, build_tree, pack_batch
from visualgen.upsample.decoder import find_accepted_path

SEQUENCES = 6
PATHS = 6
DEPTH = 12
WORDS = 3


def make_sequence(number, prompt=(), output=()):
    """Its position, temperature and random numbers all tell which one it is."""
    cached = 100 * number
    request = DecodeRequest([0] * cached + list(prompt), max_tokens=50, temperature=2.0**-number)
    return DecodeSequence(number, request, cached + np.arange(100.0), cached, list(output))


def pack_one_tree(root, paths):
    depth = max(map(len, paths))
    drafts = [[Draft(token, 1.0) for token in path] for path in paths]
    return pack_batch([], {make_sequence(0): build_tree(root, drafts, len(paths), depth)}, depth)


def worked_example():
    return pack_one_tree(7, [[1, 2, 3], [1, 2, 4], [5, 2, 3]])


def test_the_worked_example():
    batch = worked_example()
    assert batch.tokens.tolist() == [7, 1, 2, 3, 4, 5, 2, 3]
    assert batch.draft_indices.tolist() == [[[0, 1, 2, 3], [0, 1, 2, 4], [0, 5, 6, 7]]]
    assert batch.position_offsets.tolist() == [[0, 1, 2, 3, 3, 1, 2, 3]]
    assert batch.packed_masks.tobytes() == np.array([1, 3, 7, 15, 23, 33, 97, 225], dtype=np.int32).tobytes()
    assert batch.generation_lengths.tolist() == [8]


def test_the_longest_run_of_right_drafts_wins():
    batch = worked_example()

    def accepted(samples):
        return find_accepted_path(batch.draft_tokens[0], batch.draft_indices[0], np.array(samples)).tolist()

    assert accepted([1, 2, 4, 0, 0, 0, 0, 0]) == [0, 1, 2, 4]
    assert accepted([5, 2, 3, 0, 0, 2, 9, 0]) == [0, 5, 6]
    assert accepted([9, 2, 3, 0, 0, 2, 3, 0]) == [0]  # right drafts after a wrong one do not count


def test_bit_31_makes_a_word_negative():
    assert pack_one_tree(0, [range(32)]).packed_masks[30:].tolist() == [[2**31 - 1, 0], [-1, 0], [-1, 1]]


def prefixes(root, paths):
    nodes = [(root,)]
    for path in paths:
        for end in range(len(path)):
            if (node := (root, *path[: end + 1])) not in nodes:
                nodes.append(node)
    return nodes


def words_of(bits):
    words = [sum(bit << n for n, bit in enumerate(bits[32 * word : 32 * word + 32])) for word in range(WORDS)]
    return [word - 2**32 if word >= 2**31 else word for word in words]


tokens = st.integers(0, 2)  # few, so that paths share prefixes
any_paths = st.lists(st.lists(tokens, min_size=1, max_size=DEPTH), max_size=PATHS)
full_paths = st.lists(st.lists(tokens, min_size=DEPTH, max_size=DEPTH), min_size=PATHS, max_size=PATHS)
WIDEST = [[n] * DEPTH for n in range(PATHS)]  # 73 tokens


@settings(max_examples=60)
@given(
    order=st.permutations(range(SEQUENCES)),
    prompts=st.lists(st.lists(tokens, min_size=1, max_size=5), max_size=2),
    trees=st.lists(any_paths | full_paths, min_size=1, max_size=4),
)
@example(order=[5, 0, 3, 1, 4, 2], prompts=[[1, 2]], trees=[[], WIDEST, WIDEST[:3]])
def test_packing_equals_a_plain_loop(order, prompts, trees):
    prefilling = order[: len(prompts)]
    generating = order[len(prompts) :][: len(trees)]
    prefills = [make_sequence(owner, prompt) for owner, prompt in zip(prefilling, prompts, strict=True)]
    built = {}
    for owner, paths in zip(generating, trees, strict=True):
        drafts = [[Draft(token, 1 / (2 + token)) for token in path] for path in paths]
        built[make_sequence(owner, output=[8, 10 + owner])] = build_tree(10 + owner, drafts, PATHS, DEPTH)
    batch = pack_batch(prefills, built, DEPTH)

    flat = []
    positions = []
    words = []
    for owner, prompt in zip(prefilling, prompts, strict=True):
        flat += prompt
        positions += [100 * owner + n for n in range(len(prompt))]
    for number, (owner, paths) in enumerate(zip(generating, trees, strict=True)):
        nodes = prefixes(10 + owner, paths)
        mask = [[node[: len(other)] == other for other in nodes] for node in nodes]
        flat += [node[-1] for node in nodes]
        positions += [100 * owner + len(node) - 1 for node in nodes]
        words += map(words_of, mask)
        assert batch.masks()[len(prompts) + number].tolist() == mask
        assert batch.generation_lengths[number] == len(nodes)
        padding = [0] * (max(batch.generation_lengths) - len(nodes))
        assert batch.position_offsets[number].tolist() == [len(node) - 1 for node in nodes] + padding
        for row, path in enumerate(paths):
            whole = (10 + owner, *path)
            rest = DEPTH - len(path)
            assert batch.draft_tokens[number, row].tolist() == [*whole] + [PAD] * rest
            places = [nodes.index(whole[: end + 1]) for end in range(len(whole))]
            assert batch.draft_indices[number, row].tolist() == places + [0] * rest
            assert batch.draft_probs[number, row].tolist() == [math.log(1 / (2 + t)) for t in path] + [-math.inf] * rest
        assert (batch.draft_tokens[number, len(paths) :, 1:] == PAD).all()
    owners = [*prefilling, *generating]
    assert (batch.sequence_ids.tolist(), batch.num_prefills) == (owners, len(prompts))
    assert (batch.tokens.tolist(), batch.position_ids.tolist(), batch.packed_masks.tolist()) == (flat, positions, words)
    assert batch.inverse_temperatures.tolist() == [2**owner for owner in owners]
    first_draws = [100 * owner for owner in prefilling] + [100 * owner + 2 for owner in generating]
    assert batch.draws.tolist() == [list(range(first, first + DEPTH + 1)) for first in first_draws]
