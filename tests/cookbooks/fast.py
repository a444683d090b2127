"""What notebooks 05 and 09 both say of `fast=True`. It must hold whatever this CPU makes it choose."""

import torch

from visualgen.media.compare import psnr


def check_fast(notebook, exact_picture):
    """Returns the choice."""
    receipt = notebook.value("fast.receipt")
    picture = notebook.value("fast.image[0]")
    choice = receipt["runtime"]["fast"]
    printed = notebook.text("passed_over")
    assert all(reason in printed for reason in choice["passed_over"]) and str(receipt["kernels"]) in printed
    assert all(choice[part] in printed for part in ("attention", "weights", "decoder") if choice[part])
    assert choice["psnr"] is None or choice["psnr"] >= 35
    if receipt["kernels"] == {"attention": "sdpa"}:
        assert torch.equal(picture, exact_picture)
    else:
        assert 25 < psnr(picture, exact_picture) < 100
    return choice
