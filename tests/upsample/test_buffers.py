"""Trees and packing, against TensorRT-LLM's layout and against plain loops."""

import math

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from visualgen.upsample.accept import best_path
from visualgen.upsample.buffers import PAD, SlotBuffers

SLOTS, PATHS, DEPTH, WORDS = 6, 6, 12, 3


def sure(paths):
    return [[(token, 1.0) for token in path] for path in paths]


def worked_example():
    buffers = SlotBuffers(1, 3, 3)
    buffers.set_drafts(0, 7, sure([[1, 2, 3], [1, 2, 4], [5, 2, 3]]))
    return buffers.pack({}, [0])


def test_the_worked_example():
    batch = worked_example()
    assert batch.tokens.tolist() == [7, 1, 2, 3, 4, 5, 2, 3]
    assert batch.draft_indices.tolist() == [[[0, 1, 2, 3], [0, 1, 2, 4], [0, 5, 6, 7]]]
    assert batch.position_offsets.tolist() == [[0, 1, 2, 3, 3, 1, 2, 3]]
    assert batch.packed_masks.tobytes() == np.array([1, 3, 7, 15, 23, 33, 97, 225], dtype=np.int32).tobytes()
    assert batch.generation_lengths.tolist() == [8]


def test_the_longest_run_of_right_drafts_wins():
    batch = worked_example()

    def accepted(picks):
        return best_path(batch.draft_tokens[0], batch.draft_indices[0], np.array(picks)).tolist()

    assert accepted([1, 2, 4, 0, 0, 0, 0, 0]) == [0, 1, 2, 4]
    assert accepted([5, 2, 3, 0, 0, 2, 9, 0]) == [0, 5, 6]
    assert accepted([9, 2, 3, 0, 0, 2, 3, 0]) == [0]  # right drafts after a wrong one do not count


def test_bit_31_makes_a_word_negative():
    buffers = SlotBuffers(1, 1, 32)
    buffers.set_drafts(0, 0, sure([range(32)]))
    assert buffers.pack({}, [0]).packed_masks[30:].tolist() == [[2**31 - 1, 0], [-1, 0], [-1, 1]]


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
    order=st.permutations(range(SLOTS)),
    prompts=st.lists(st.lists(tokens, min_size=1, max_size=5), max_size=2),
    trees=st.lists(any_paths | full_paths, min_size=1, max_size=4),
)
@example(order=[5, 0, 3, 1, 4, 2], prompts=[[1, 2]], trees=[[], WIDEST, WIDEST[:3]])
def test_packing_equals_a_plain_loop(order, prompts, trees):
    buffers = SlotBuffers(SLOTS, PATHS, DEPTH)
    for slot in order:
        buffers.set_drafts(slot, 9, sure(WIDEST))  # an earlier step, which must leave no trace
        buffers.position_ids_base[slot], buffers.inverse_temperatures[slot] = 100 * slot, slot + 0.5
        buffers.draws[slot] = slot / 10
    contexts, generating = dict(zip(order, prompts, strict=False)), order[len(prompts) :][: len(trees)]
    for slot, paths in zip(generating, trees, strict=True):
        buffers.set_drafts(slot, 10 + slot, [[(token, 1 / (2 + token)) for token in path] for path in paths])
    batch = buffers.pack(contexts, generating)

    flat, positions, words = [], [], []
    for slot, prompt in contexts.items():
        flat += prompt
        positions += [100 * slot + n for n in range(len(prompt))]
    for number, (slot, paths) in enumerate(zip(generating, trees, strict=True)):
        nodes = prefixes(10 + slot, paths)
        mask = [[node[: len(other)] == other for other in nodes] for node in nodes]
        flat += [node[-1] for node in nodes]
        positions += [100 * slot + len(node) - 1 for node in nodes]
        words += map(words_of, mask)
        assert batch.masks()[len(prompts) + number].tolist() == mask
        assert batch.generation_lengths[number] == len(nodes)
        padding = [0] * (max(batch.generation_lengths) - len(nodes))
        assert batch.position_offsets[number].tolist() == [len(node) - 1 for node in nodes] + padding
        for row, path in enumerate(paths):
            whole, rest = (10 + slot, *path), DEPTH - len(path)
            assert batch.draft_tokens[number, row].tolist() == [*whole] + [PAD] * rest
            places = [nodes.index(whole[: end + 1]) for end in range(len(whole))]
            assert batch.draft_indices[number, row].tolist() == places + [0] * rest
            assert batch.draft_probs[number, row].tolist() == [math.log(1 / (2 + t)) for t in path] + [-math.inf] * rest
        assert (batch.draft_tokens[number, len(paths) :, 1:] == PAD).all()
    slots = [*contexts, *generating]
    assert (batch.slots.tolist(), batch.contexts) == (slots, len(prompts))
    assert (batch.tokens.tolist(), batch.position_ids.tolist(), batch.packed_masks.tolist()) == (flat, positions, words)
    assert batch.inverse_temperatures.tolist() == [slot + 0.5 for slot in slots]
    assert batch.draws[:, -1].tolist() == [slot / 10 for slot in slots]
