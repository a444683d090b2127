"""A decoder that is wide enough for the exact savings, packed weights and narrow formats, against stock diffusers."""

from functools import partial

import pytest
import torch
from diffusers import AutoencoderKLWan
from torch.utils.flop_counter import FlopCounterMode

import visualgen as vg
from tests.helpers import QUICK, levels_apart
from visualgen.errors import GenerationError
from visualgen.media.compare import psnr
from visualgen.models import vae_layers
from visualgen.models.tiles import cut_into_tiles
from visualgen.models.vae import LEAST_WIDTH, Autoencoder, to_bytes
from visualgen.optimize.onednn import CausalConvolution, Int8Filter
from visualgen.pocket.random_model import published_vae, random_vae, save_random_model

PUBLISHED = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
x86 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="INT8 convolutions are for x86")


@pytest.fixture(scope="module", params=[PUBLISHED, {}], ids=["as Cosmos3's", "as Wan 2.1's"])
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("vae")
    sizes = {"base_dim": 4, "decoder_base_dim": LEAST_WIDTH, "num_res_blocks": 1}
    vae = AutoencoderKLWan(**sizes, latents_mean=[0] * 16, latents_std=[1] * 16, **request.param)
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):
            weight.data.uniform_(0.5, 2)
    vae.save_pretrained(folder)
    return folder


def draw(*grid):
    return torch.randn(1, 16, *grid, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def stock_frames(folder, latents):
    return to_bytes(AutoencoderKLWan.from_pretrained(folder).decode(latents).sample[0])


@pytest.mark.parametrize("plain_weights", [False, True])
def test_clips_and_stills_of_changing_sizes_are_within_a_level(folder, plain_weights):
    ours = Autoencoder(folder, "cpu", torch.float32, plain_weights=plain_weights)
    for grid in [(4, 2, 3), (1, 5, 1), (2, 2, 3)]:
        assert levels_apart(ours.decode(draw(*grid)), stock_frames(folder, draw(*grid))) <= 1
    assert (ours.vae.decoder.conv_in.weight is not None) == plain_weights
    assert (ours.kernel, ours.warnings) == (None, [])


def test_a_first_frame_and_a_clip_encode_as_in_stock(folder):
    stock = AutoencoderKLWan.from_pretrained(folder).requires_grad_(False)
    ours = Autoencoder(folder, "cpu", torch.float32)
    frames = torch.randint(256, (5, 32, 48, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    wanted = stock.encode(frames.permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mode()
    torch.testing.assert_close(ours.encode(frames), wanted, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.encode(frames[:1]), wanted[:, :, :1], atol=1e-4, rtol=0)


def test_tiles_have_no_seam(folder):
    ours = Autoencoder(folder, "cpu", torch.float32)
    latents = draw(2, 1, 30)
    frames = ours.empty_frames(latents)
    ours.decode_tiles(frames, latents, cut_into_tiles(latents, 2))
    assert levels_apart(frames, ours.decode(latents)) <= 1


@pytest.mark.parametrize(("frames", "least"), [(1, 2.8), (48, 1.07)])
def test_the_published_decoder_takes_less_arithmetic(frames, least):
    def count_operations(decoder):
        kept = [None] * 100
        counts = []
        for index in range(min(frames, 3)):
            with FlopCounterMode(display=False) as counter:
                decoder(torch.empty(1, 48, 1, 64, 64, device="meta"), kept, [0], first_chunk=index == 0)
            counts.append(counter.get_total_flops())
        return sum(counts) + (frames - len(counts)) * counts[-1]

    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "linspace", partial(torch.linspace, device="cpu"))
        vae = published_vae().requires_grad_(False)
    stock = count_operations(vae.decoder)
    vae_layers.save_arithmetic(vae)
    assert stock / count_operations(vae.decoder) >= least


@x86
@pytest.mark.parametrize("kept_frames", [0, 1, 2])
@pytest.mark.parametrize("offset", [-5, 0, 5])
def test_an_int8_convolution_agrees_with_float64(kept_frames, offset):
    torch.manual_seed(0)
    conv = torch.nn.Conv3d(48, 40, 3, padding=(0, 1, 1)).requires_grad_(False)
    frames = torch.randn(1, 48, kept_frames + 2, 5, 7) + offset
    kept = frames[:, :, :kept_frames] if kept_frames else None
    got = CausalConvolution(conv, channel_sizes=torch.ones(48))(frames[:, :, kept_frames:], kept)
    wanted = conv.double()(torch.nn.functional.pad(frames.double(), (0, 0, 0, 0, 2 - kept_frames, 0)))
    assert (got - wanted).abs().sum() / wanted.abs().sum() < 0.025


@pytest.mark.parametrize(
    ("dtype", "int8"),
    [
        pytest.param(torch.float32, True, marks=x86),
        pytest.param(torch.bfloat16, False, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, True, marks=[x86, pytest.mark.slow]),
    ],
)
def test_a_narrow_format_stays_close_and_hides_no_nan(folder, dtype, int8):
    ours = Autoencoder(folder, "cpu", torch.float32)
    ours.load(dtype, int8)  # without VNNI, the self-test would turn INT8 down for these random weights of Wan 2.1's
    assert (ours.dtype, ours.kernel, ours.warnings) == (dtype, "int8" if int8 else None, [])
    latents = draw(2, 2, 3)
    assert 35 < psnr(ours.decode(latents), stock_frames(folder, latents)) < 70
    latents[0, 0, 1, 0, 0] = torch.inf
    with pytest.raises(GenerationError, match="NaN or infinity"):
        ours.decode(latents)


@x86
def test_int8_bears_a_channel_that_is_far_larger_than_the_rest(folder, tmp_path):
    """One channel is made 300 times as large, and its weights as much smaller, which float32 does not mind."""
    vae = AutoencoderKLWan.from_pretrained(folder).requires_grad_(False)
    for block in vae.decoder.up_blocks[-1].resnets:
        block.norm2.gamma[0] *= 300
        block.conv2.weight[:, 0] /= 300
    vae.save_pretrained(tmp_path)
    ours = Autoencoder(tmp_path, "cpu", torch.float32)
    ours.load(torch.float32, int8=True)
    assert psnr(ours.decode(draw(2, 2, 3)), stock_frames(tmp_path, draw(2, 2, 3))) > 35


@x86
def test_trained_weights_pass_the_self_test_in_int8(monkeypatch):
    monkeypatch.setattr("visualgen.models.vae.LEAST_WIDTH", 1)
    ours = Autoencoder(vg.checkpoint_path("pocket") / "vae", "cpu", torch.float32, int8=True)
    assert (ours.kernel, ours.warnings) == ("int8", [])


@x86
def test_int8_that_spoils_the_picture_runs_in_float32_with_a_warning(folder, monkeypatch):
    prepare = Int8Filter.prepare
    monkeypatch.setattr(Int8Filter, "prepare", lambda self, picture: prepare(self, picture.round()))
    ours = Autoencoder(folder, "cpu", torch.float32, int8=True)
    assert ours.kernel is None and "failed its self-test in int8, so it runs in float32" in ours.warnings[0]
    assert levels_apart(ours.decode(draw(2, 2, 3)), stock_frames(folder, draw(2, 2, 3))) <= 1


def test_a_cpu_with_no_kernel_for_bfloat16_runs_in_float32_with_a_warning(folder, monkeypatch):
    decoded_groups = Autoencoder.decoded_groups

    def only_in_float32(self, latents):
        if self.dtype != torch.float32:
            raise RuntimeError("could not create a primitive descriptor")
        return decoded_groups(self, latents)

    monkeypatch.setattr(Autoencoder, "decoded_groups", only_in_float32)
    ours = Autoencoder(folder, "cpu", torch.bfloat16)
    assert (ours.dtype, ours.kernel) == (torch.float32, "float32") and "primitive descriptor" in ours.warnings[0]


@pytest.mark.slow
def test_one_compiled_graph_serves_every_norm_and_size(folder):
    ours = Autoencoder(folder, "cpu", torch.float32, plain_weights=True)
    vae_layers.adapt_to_gpu(ours.vae)
    vae_layers.compile_decoder(ours.vae.decoder)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for grid in [(3, 2, 3), (1, 4, 8), (1, 16, 8)]:
            assert levels_apart(ours.decode(draw(*grid)), stock_frames(folder, draw(*grid))) <= 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    wide = partial(random_vae, base_dim=16, decoder_base_dim=LEAST_WIDTH, num_res_blocks=1)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 128}
    return save_random_model(
        folder, distilled=True, make_vae=wide, num_attention_heads=2, num_key_value_heads=2, **sizes
    )


@pytest.mark.parametrize(
    ("config", "least_psnr"),
    [
        ({"cpu_offload_config": {"enable": True, "stages": ["generator", "vae"]}}, 70),
        ({"vae_config": {"quant_conv_config": {"quant_algo": "NVFP4"}}}, 20),
        pytest.param({"parallel_config": {"ulysses_size": 2, "parallel_vae_size": 2}}, 70, marks=pytest.mark.slow),
    ],
    ids=["offload", "NVFP4", "strips"],
)
def test_it_works_with_the_other_settings_of_the_vae(model, config, least_psnr):
    params = vg.VisualGenParams(seed=0, width=96, height=64, num_frames=5)
    with vg.VisualGen(model, QUICK) as plain, vg.VisualGen(model, QUICK | config) as other:
        assert psnr(other.generate("a car", params).video, plain.generate("a car", params).video) > least_psnr
