"""The decoder in tiles, and in a GPU's layout, against stock diffusers."""

import pytest
import torch
from diffusers import AutoencoderKLWan

import visualgen as vg
from tests.helpers import QUICK, levels_apart
from visualgen.errors import OutOfMemoryError
from visualgen.models.tiles import cut_into_tiles
from visualgen.models.vae import Autoencoder, to_bytes
from visualgen.models.vae_layers import adapt_to_gpu, save_arithmetic

PUBLISHED = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}


@pytest.fixture(scope="module", params=[PUBLISHED, {}], ids=["as Cosmos3's", "as Wan 2.1's"])
def folder(request, tmp_path_factory):
    """Narrow, but as deep as the published ones, so that a pixel depends on as many latents."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("vae")
    vae = AutoencoderKLWan(base_dim=4, latents_mean=[0] * 16, latents_std=[1] * 16, **request.param)
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):
            weight.data.uniform_(0.5, 2)
    vae.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("sides", "count"), [((1, 45), 2), ((45, 1), 4), ((1, 3), 16)])
def test_tiles_have_no_seam(folder, sides, count):
    latents = torch.randn(1, 16, 3, *sides, generator=torch.Generator().manual_seed(0))
    stock = AutoencoderKLWan.from_pretrained(folder).double()
    decoder = stock.decoder

    @torch.no_grad()
    def decoded():
        kept = [None] * 100
        frames = latents.double().split(1, dim=2)
        return torch.cat([decoder(x, kept, [0], first_chunk=not n) for n, x in enumerate(frames)], dim=2)

    whole = decoded()
    tiles = cut_into_tiles(latents, count)
    parts = []
    for tile in tiles:
        with tile.decoding(decoder):
            parts.append(decoded())
    assert len(tiles) == min(count, max(sides))
    torch.testing.assert_close(torch.cat(parts, dim=tiles[0].axis), whole, atol=1e-6, rtol=0)


def test_a_gpus_layout_gives_the_same_latents_and_pixels(folder):
    stock = AutoencoderKLWan.from_pretrained(folder).requires_grad_(False)
    ours = Autoencoder(folder, "cpu", torch.float32)
    adapt_to_gpu(ours.vae)
    save_arithmetic(ours.vae)
    frames = torch.randint(256, (9, 32, 48, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    latents = stock.encode(frames.permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mode()
    torch.testing.assert_close(ours.encode(frames), latents, atol=1e-4, rtol=0)
    assert levels_apart(ours.decode(latents), to_bytes(stock.decode(latents).sample[0])) <= 1


def test_a_decoder_that_runs_out_of_memory_starts_again_in_tiles():
    params = vg.VisualGenParams(seed=0, num_frames=5, num_inference_steps=4)
    with vg.VisualGen("pocket-4step", QUICK) as engine:
        wanted = engine.generate("a red car", params)
        room = 96 // (engine._executor.pipeline.autoencoder.vae.config.patch_size or 1) - 1  # a column too few
        shortage = torch.OutOfMemoryError("CUDA out of memory")

        def allocate(conv, inputs):
            if inputs[0].shape[-1] > room:
                raise shortage

        engine._executor.pipeline.autoencoder.vae.decoder.conv_out.register_forward_pre_hook(allocate)
        got = engine.generate("a red car", params)
        shortage = RuntimeError("GET was unable to find an engine to execute this computation")
        assert engine.generate("a red car", params).receipt["kernels"]["vae"] == "tiled"
        shortage = RuntimeError("CUDA error: out of memory")
        room = 1
        with pytest.raises(OutOfMemoryError, match="try a smaller size"):
            engine.generate("a red car", params)
    assert levels_apart(got.video, wanted.video) <= 1
    assert got.receipt["kernels"]["vae"] == "tiled" and "ran in 2 tiles" in str(got.receipt["warnings"])
    assert "vae" not in wanted.receipt["kernels"]
