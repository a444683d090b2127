from tests.helpers import QUICK
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.config.args import load_config
from visualgen.request.warm_up import plan_warm_up, warm_up_shapes


def test_each_resolution_is_planned_at_each_length_and_bad_ones_are_named():
    shapes = {"resolutions": [[64, 96], [65, 96], [0, 96]], "num_frames": [1, 5]}
    plans, problems = plan_warm_up(load_config({"compilation_config": shapes}), open_checkpoint("pocket"))
    assert [(plan.width, plan.num_frames, plan.task) for plan in plans] == [
        (96, 1, "text-to-image"),
        (96, 5, "image-to-video"),
    ]
    assert all(plan.num_inference_steps == 2 and not plan.use_guardrails for plan in plans)
    assert len(problems) == 4
    assert problems[0].startswith("[65, 96] x 1 frames: width and height must be multiples")
    assert problems[-1] == "[0, 96] x 5 frames: sizes must be positive"


def test_the_default_is_the_models_own_shape():
    checkpoint = open_checkpoint("pocket-4step")
    assert list(map(str, warm_up_shapes(load_config(None), checkpoint))) == ["96x64 with 17 frames"]
    assert warm_up_shapes(load_config(QUICK), checkpoint) == []
