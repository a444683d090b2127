"""pocket-omni's training step on a GPU."""

import numpy as np
import pytest
import torch

from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.pocket.loop import Stage


@pytest.mark.gpu
def test_a_replayed_step_has_the_gradient_of_an_eager_one(tmp_path):
    pytest.importorskip("cv2")  # for the hints
    pytest.importorskip("scipy")
    from visualgen.pocket.omni import examples, gradients, lessons, training

    rng = np.random.default_rng(0)
    syllabus = lessons.Syllabus(examples.Encoder("cuda").encode_shard(examples.draw_shard(rng, 20)).examples())
    stock = training.build_omni_transformer()
    training.start_from_teacher(stock)
    finder = gradients.Gradients(Cosmos3Transformer(stock.cuda()), Stage("omni", tmp_path, 1, device="cuda"))
    with finder.own_stream():
        for _ in range(2):  # the second has other clips, prompts and noise than were captured
            exercises = [gradients.draw_exercise(each, "cuda") for each in syllabus.lessons(1, rng, batch=2)]
            losses, gradient = finder.graphs.run("step", finder.losses_and_gradient, exercises)
        wanted_losses, wanted = finder.losses_and_gradient(exercises)
        assert len(finder.graphs.captured) == 1, finder.graphs.failure
        torch.testing.assert_close(losses, wanted_losses)
        assert (gradient - wanted).norm() < 1e-3 * wanted.norm()
