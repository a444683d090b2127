"""Under torchrun: `-m tests.parallel.layouts CASES OUT` runs each case on the same ranks, which saves starting them."""

import json
import pickle
import sys
from pathlib import Path

import torch.distributed as dist

import visualgen as vg
from visualgen.engine.runner import Runner
from visualgen.guardrail.policy import make_policy
from visualgen.parallel.mesh import lay_out
from visualgen.request.service import open_service

PROMPT = "a red car drives right"


def run(model, config, fields):
    service = open_service(model, config, "cpu", make_policy("on", None, False))
    runner = Runner(service, warm_up=False, mesh=lay_out(service.args.parallel_config))
    if dist.get_rank():
        return runner.follow()
    image = fields.pop("image", None)
    params = vg.VisualGenParams(**fields, image_reference=image and vg.MediaRef(image, "path"))
    frames, receipt = runner.run(
        service.admit(PROMPT, params), lambda step: service.checkpoint.is_cosmos3 and step.preview()
    )
    runner.close()
    model = getattr(runner.pipeline, "transformer", None)
    return frames.numpy(), receipt, model and sum(weight.nbytes for weight in model.generator.state_dict().values())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {name: run(*case) for name, case in json.loads(Path(sys.argv[1]).read_text()).items()}
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_bytes(pickle.dumps(results))
    dist.destroy_process_group()
