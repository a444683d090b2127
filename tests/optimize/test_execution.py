"""Offload, the kept prompts, compiling, graphs and markers: none may change a pixel."""

from dataclasses import replace

import pytest
import torch
import yaml

import visualgen as vg
from tests.helpers import FIRST_FRAME, IMAGE, INT8, QUICK, levels_apart
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.execution.devices import find_gpu
from visualgen.execution.plan import plan_execution
from visualgen.media.compare import psnr
from visualgen.optimize.graphs import CudaGraphs, tensors_in

CLIP = vg.VisualGenParams(seed=0, num_frames=5, image_reference=vg.MediaRef(FIRST_FRAME, "path"))
STILL = vg.VisualGenParams(seed=0, extra_params=IMAGE)


def in_a_file(tensor):
    return tensor.untyped_storage().filename is not None


@pytest.mark.parametrize("weights", [{}, {"quant_algo": "INT8"}])
def test_offload_keeps_one_stage_resident_and_changes_nothing(weights):
    config, seen = QUICK | {"quant_config": weights}, []
    offload = {"cpu_offload_config": {"enable": True, "stages": ["reasoner", "generator", "vae"]}}
    with vg.VisualGen("pocket-4step", config | offload) as engine, vg.VisualGen("pocket-4step", config) as plain:
        pipeline = engine._executor.pipeline
        model, vae = pipeline.transformer, pipeline.autoencoder.vae
        stages = {"reasoner": model.reasoner, "generator": model.generator, "vae": vae}

        def note(*ignored):
            held = {name: {not in_a_file(x) for x in each.state_dict().values()} for name, each in stages.items()}
            assert all(len(states) == 1 for states in held.values())
            seen.append([name for name, states in held.items() if True in states])

        for module in (model.reasoner[0], model.generator[0], vae.encoder):
            module.register_forward_pre_hook(note)
        note()
        got = engine.generate("a red car jumps", CLIP, on_step=lambda step: step.preview())
        assert torch.equal(got.video, plain.generate("a red car jumps", CLIP).video)
    assert seen == [[], ["reasoner"], ["vae"], *[["generator"]] * 4]


def test_a_single_stage_leaves_when_it_is_done():
    with vg.VisualGen(
        "pocket-4step", QUICK | {"cpu_offload_config": {"enable": True, "stages": ["reasoner"]}}
    ) as engine:
        weight, seen = engine._executor.pipeline.transformer.reasoner[0].mlp.up_proj.weight, []
        engine.generate("a car", STILL, on_step=lambda step: seen.append(in_a_file(weight)))
    assert seen == [True] * 4


def test_an_unknown_stage_is_refused():
    with pytest.raises(vg.ConfigError, match=r"no 'genrator'.*did you mean 'generator'"):
        vg.VisualGen("pocket", {"cpu_offload_config": {"enable": True, "stages": ["genrator"]}})


def test_recent_prompts_are_read_once():
    with vg.VisualGen("pocket-4step", QUICK) as engine:
        reads = []
        engine._executor.pipeline.transformer.reasoner[0].register_forward_pre_hook(lambda *_: reads.append(1))
        words = ["car", "robot", "car", "truck", "red", "blue", "car", "robot"]
        pictures = [engine.generate(word, STILL).image for word in words]
    assert len(reads) == 6 and torch.equal(pictures[0], pictures[6]) and torch.equal(pictures[1], pictures[7])


def test_layers_are_marked():
    with (
        vg.VisualGen("pocket-4step", QUICK | {"enable_layerwise_nvtx_marker": True}) as engine,
        torch.profiler.profile() as profile,
    ):
        engine.generate("a car", STILL)
    assert [event.count for event in profile.key_averages() if event.key.startswith("transformer.")] == [4] * 5


class Replayed(CudaGraphs):
    """As a CUDA graph does, it reads and writes only the tensors that it was captured with."""

    def record(self, function, arguments):
        outputs = function(*arguments)

        def replay():
            for old, new in zip(tensors_in(outputs), tensors_in(function(*arguments)), strict=True):
                old.copy_(new)

        return replay, outputs


@pytest.mark.parametrize("model", ["FLUX.1-dev", pytest.param("Wan2.1-T2V-1.3B", marks=pytest.mark.slow)])
def test_one_graph_serves_all_prompts_and_is_given_every_tensor_that_changes(family, model):
    params = vg.VisualGenParams(seed=0, num_inference_steps=3, width=32, height=32, num_frames=1)
    prompts = ("a red car", "a blue robot drives right at night")

    def pixels(output):
        return output.image if output.video is None else output.video

    with vg.VisualGen(family(model), QUICK) as engine:
        pipeline = engine._executor.pipeline
        wanted = [pixels(engine.generate(prompt, params)) for prompt in prompts]
        engine._executor = engine._executor.variant(replace(engine._executor.execution, cuda_graphs=True))
        graphs = pipeline.graphs = Replayed()
        for prompt, expected in zip(prompts, wanted, strict=True):
            assert torch.equal(pixels(engine.generate(prompt, params)), expected)
            assert len(graphs.captured) == len(pipeline.checkpoint.family.blocks)
        pipeline.graphs = CudaGraphs()  # there is no GPU to capture on
        failed = engine.generate(prompts[0], params)
    assert torch.equal(pixels(failed), wanted[0]) and "CUDA graphs are off" in str(failed.receipt["warnings"])


@pytest.mark.parametrize(("model", "captures"), [("pocket", False), ("Qwen-Image", False), ("FLUX.1-dev", True)])
def test_graphs_are_idle_where_each_prompt_length_would_need_its_own(family, model, captures):
    checkpoint = open_checkpoint(model if model == "pocket" else family(model))
    args = vg.VisualGenArgs.from_dict({"cuda_graph_config": {"enable": True}})
    execution = plan_execution(args, checkpoint, find_gpu("H100").as_device())
    assert execution.cuda_graphs == captures
    assert [note.split(",")[0] for note in execution.notes] == (
        [] if captures else ["cuda_graph_config.enable is idle"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["pocket-4step", "Wan2.1-T2V-1.3B", "Qwen-Image"])
def test_blocks_compile_whole_and_once(family, model):
    torch.compiler.reset()
    config = {"compilation_config": {"resolutions": [[64, 96]], "num_frames": [5]}}
    if model == "pocket-4step":
        config |= yaml.safe_load(INT8.read_text()) | {"quant_config": {"quant_algo": "INT8"}} | config
        config["attention_config"]["sparse_attention_config"] = {"algorithm": "sol_attn", "dense_layers": [1]}
    params = vg.VisualGenParams(width=96, height=64, num_frames=5, num_inference_steps=4, seed=5)
    folder, compiling = model if model == "pocket-4step" else family(model), {"enable": True, "enable_fullgraph": True}
    with (
        vg.VisualGen(folder, config | {"torch_compile_config": compiling}) as compiled,
        vg.VisualGen(folder, config) as eager,
    ):
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
        for prompt in ("a car", "a red car drives right at night"):
            with torch.compiler.set_stance("fail_on_recompile"):
                got = compiled.generate(prompt, params)
            pair = [each.image if each.video is None else each.video for each in (got, eager.generate(prompt, params))]
            assert psnr(*pair) > 35 if model == "pocket-4step" else levels_apart(*pair) <= 1
        compiled.generate("a car", params.model_copy(update={"width": 64}))
        again = compiled.generate(prompt, params)
    assert got.receipt["runtime"]["compiled"] and torch.equal(
        pair[0], again.image if again.video is None else again.video
    )
