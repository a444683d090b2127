"""Stages taking turns, on a CPU: a weight that is away lies in a mapped file, and one in use in ordinary memory."""

import pytest
import torch
from torch import nn

from visualgen.optimize.offload import Offload

COMPONENTS = ("encoder", "denoiser", "vae", "other")


def managed(*stages):
    offload = Offload(stages, "cpu", pin=False)
    layers = {name: nn.Linear(4, 4).requires_grad_(False) for name in COMPONENTS}
    for name, layer in layers.items():
        offload.manage(name, [layer])
    return offload, layers


def on_the_device(layers):
    return {name for name, layer in layers.items() if layer.weight.untyped_storage().filename is None}


def test_one_stage_is_on_the_device_at_a_time_and_weights_keep_their_values():
    offload, layers = managed(("encoder",), ("denoiser", "vae"))
    before = {name: layer.weight.clone() for name, layer in layers.items()}
    assert on_the_device(layers) == {"other"}
    for component, wanted in (("encoder", {"encoder"}), ("vae", {"denoiser", "vae"}), ("other", {"denoiser", "vae"})):
        offload.use(component)
        assert on_the_device(layers) == wanted | {"other"}
        assert all(torch.equal(layers[name].weight, before[name]) for name in COMPONENTS)


def test_an_only_stage_leaves_when_anything_else_runs():
    offload, layers = managed(("encoder",))
    offload.use("encoder")
    assert on_the_device(layers) == set(COMPONENTS)
    offload.use("vae")
    assert on_the_device(layers) == set(COMPONENTS) - {"encoder"}


def test_a_stage_that_does_not_fit_leaves_nothing_behind(monkeypatch):
    offload, layers = managed(("encoder",), ("denoiser", "vae"))
    offload.use("encoder")
    copy = torch.Tensor.to

    def no_room_for_the_vae(tensor, *arguments, **options):
        if tensor.data_ptr() == layers["vae"].weight.data_ptr():
            raise MemoryError
        return copy(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", no_room_for_the_vae)
    with pytest.raises(MemoryError):
        offload.use("denoiser")
    assert on_the_device(layers) == {"other"} and offload.resident == ()
