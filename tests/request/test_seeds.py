"""Seeds that we draw survive a double and a spreadsheet's cell, and only their low 32 bits count."""

import numpy as np

import visualgen as vg
from tests.helpers import IMAGE
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.client.bodies import make_body
from visualgen.request.resolve import resolve


def test_drawn_seeds_are_short_and_differ():
    checkpoint = open_checkpoint("pocket-4step")
    by_server = [resolve("a car", vg.VisualGenParams(), checkpoint).seed for _ in range(8)]
    by_client = [make_body("a car", None, {})["seed"] for _ in range(8)]
    for seeds in (by_server, by_client):
        assert len(set(seeds)) > 6
        for seed in seeds:
            later = seed + 1000  # as for a long clip's chunks
            assert f"{float(later):.11g}" == str(later)  # a spreadsheet shows a longer number with an exponent


def test_only_the_low_32_bits_of_a_seed_count(student):
    def picture(seed):
        output = student.generate("a red car", vg.VisualGenParams(seed=seed, extra_params=IMAGE))
        assert output.receipt["request"]["seed"] == seed
        return output.image

    plain = picture(5)
    assert np.array_equal(picture(5 + 2**32 + 2**63), plain)
    assert not np.array_equal(picture(5 + 2**31), plain)
