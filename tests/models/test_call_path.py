"""There is one forward pass, and a newcomer can follow it from the sampler to the kernel."""

import inspect
from itertools import pairwise
from pathlib import Path

import jedi
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import IMAGE
from visualgen.cli import app
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.pocket import teacher
from visualgen.pocket.vae import CHANNELS

PACKAGE = Path(vg.__file__).parent


class AttentionCalls(TorchFunctionMode):
    """Keeps our part of the stack, outermost first, for each call of SDPA in a generator's block."""

    def __init__(self):
        super().__init__()
        self.stacks = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            ours = [frame for frame in inspect.stack(context=0) if Path(frame.filename).is_relative_to(PACKAGE)]
            if "GeneratorBlock.forward" in map(name_of, ours):
                self.stacks.append(ours[::-1])
        return function(*args, **kwargs or {})


def name_of(frame):
    return frame.frame.f_code.co_qualname


def names_from(first, stack):
    names = [name_of(frame) for frame in stack]
    return names[names.index(first) :]


@pytest.fixture(scope="module")
def served(student):
    with AttentionCalls() as calls:
        student.generate("a red car", vg.VisualGenParams(seed=0, extra_params=IMAGE))
    return calls.stacks[0]


@pytest.fixture(scope="module")
def from_sampler(served):
    return served[-len(names_from("denoise", served)) :]


def test_the_kernel_is_at_most_7_calls_and_4_files_from_the_sampler(from_sampler):
    assert len(from_sampler) <= 7
    assert len({frame.filename for frame in from_sampler}) <= 4


def definitions_called_at(frame):
    """Ask Jedi, the engine behind many editors, what the call that `frame` waits for leads to."""
    script = jedi.Script(path=frame.filename, project=jedi.Project(PACKAGE.parent))
    line = Path(frame.filename).read_text().splitlines()[frame.lineno - 1]
    before_bracket = line.index("(", frame.positions.col_offset)
    for found in script.infer(frame.lineno, before_bracket):
        name = found.full_name.removeprefix(f"{found.module_name}.")
        yield str(found.module_path), f"{name}.forward" if found.type == "instance" else name


def test_go_to_definition_leads_along_each_of_those_calls(from_sampler):
    for caller, callee in pairwise(from_sampler):
        assert (callee.filename, name_of(callee)) in set(definitions_called_at(caller))


def test_training_runs_the_forward_pass_that_serves(served):
    model = Cosmos3Transformer(teacher.build_stock_transformer())
    clean = torch.randn(2, CHANNELS, 2, 4, 6)
    with AttentionCalls() as calls:
        text = teacher.read_prompts(model, [[1, 2, 3], [1, 2]], clean)
        teacher.flow_errors(model, clean, text, torch.tensor([0.3, 0.8]), clean_frames=1).mean().backward()
    start = "Cosmos3Transformer.forward"
    assert names_from(start, calls.stacks[0]) == names_from(start, served)


def test_tune_runs_the_sampler_and_forward_pass_that_serve(served, tmp_path):
    with AttentionCalls() as calls:
        flags = ["--prompt", "a red car", "--num_frames", "1", "--seeds", "1", "-o", str(tmp_path / "tuned.yaml")]
        result = CliRunner().invoke(app, ["tune", "pocket-4step", *flags])
    assert result.exit_code == 0, result.output
    start = "Executor.generate"
    assert names_from(start, calls.stacks[0]) == names_from(start, served)
