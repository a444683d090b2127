"""Cosmos3 checkpoints of the published sizes, as sparse files of zeros that take no disk."""

import json
import math
import shutil
import struct
from collections import defaultdict

import torch
from diffusers import AutoencoderKLWan, Cosmos3AVAEAudioTokenizer, Cosmos3OmniTransformer

from tests.helpers import edit_json
from visualgen.checkpoint.locate import BUNDLED
from visualgen.pocket.random_model import VAE_GEOMETRY, VAE_WIDTHS

SIZES = {
    "nano": {},  # diffusers' defaults
    "super": {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64},
}
VAE = VAE_GEOMETRY | VAE_WIDTHS | {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48}
ITEM_SIZES = {"F32": 4, "BF16": 2, "F8_E4M3": 1}
WEIGHTS = "diffusion_pytorch_model.safetensors"


def write_sparse(path, tensors):
    """Write a safetensors file from {name: (dtype, shape)}. Its scalars, the scales, are 1; the rest is 0."""
    scalars_first = sorted(tensors.items(), key=lambda item: len(item[1][1]))
    header = {}
    end = 0
    for name, (dtype, shape) in scalars_first:
        size = math.prod(shape) * ITEM_SIZES[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    scales = struct.pack("<f", 1) * sum(not shape for _, shape in tensors.values())
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + scales)
        file.truncate(8 + len(text) + end)


def write_vae(folder, **config):
    with torch.device("meta"):
        vae = AutoencoderKLWan(**VAE | config)
    vae.save_config(folder)
    write_sparse(folder / WEIGHTS, {name: ("BF16", tensor.shape) for name, tensor in vae.state_dict().items()})


def write_sound_decoder(checkpoint):
    """Add the sound tokenizer, whose published sizes are diffusers' defaults."""
    with torch.device("meta"):
        tokenizer = Cosmos3AVAEAudioTokenizer(encoder_enabled=False)
    folder = checkpoint / "sound_tokenizer"
    tokenizer.save_config(folder)
    write_sparse(folder / WEIGHTS, {name: ("F32", tensor.shape) for name, tensor in tokenizer.state_dict().items()})
    edit_json(checkpoint / "model_index.json", sound_tokenizer=["diffusers", type(tokenizer).__name__])


def write_transformer(folder, config, fp8):
    """One shard for each layer. With `fp8`, the layers' matrices are stored as ModelOpt stores them."""
    with torch.device("meta"):
        model = Cosmos3OmniTransformer(**config)
    model.save_config(folder)
    shards = defaultdict(dict)
    for name, tensor in model.state_dict().items():
        in_layer = name.startswith("layers.")
        shard = shards[f"layer-{name.split('.')[1]}.safetensors" if in_layer else "rest.safetensors"]
        shard[name] = ("BF16", tensor.shape)
        if fp8 and in_layer and tensor.ndim == 2:
            layer = name.removesuffix(".weight")
            shard[name] = ("F8_E4M3", tensor.shape)
            shard[f"{layer}.weight_scale"] = shard[f"{layer}.input_scale"] = ("F32", ())
    for file, tensors in shards.items():
        write_sparse(folder / file, tensors)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_checkpoint(folder, size, *, distilled=False, fp8=False, policy=False, vae=None, **config):
    """`fp8` gives the layout of `revision: fp8`, and `policy` its step policy. `vae` and `config` change sizes.

    The tokenizer is the pocket model's: each "red" in a prompt is one token.
    """
    source = BUNDLED["pocket-4step" if distilled else "pocket"]
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "visualgen.json"))
    edit_json(folder / "text_tokenizer/tokenizer.json", normalizer=None)  # it would drop repeated words
    write_vae(folder / "vae", **vae or {})
    write_transformer(folder / "transformer", SIZES[size] | config, fp8)
    if fp8:
        quantization = {"quant_method": "modelopt", "quant_algo": "FP8"}
        if policy:
            from diffusers.pipelines.cosmos.mixed_precision import FIRST_LAST_N_FP8_POLICY

            quantization["runtime"] = {"diffusion_step_policy": FIRST_LAST_N_FP8_POLICY}
        edit_json(folder / "transformer/config.json", quantization_config=quantization)
    return folder


def write_wan(folder):
    """Wan 2.1's 1.3B denoiser and its VAE. The text encoder, which transformers would read whole, is cut down."""
    import diffusers
    import transformers

    from tests.families import tokenizer

    text = transformers.UMT5Config(vocab_size=128, d_model=4096, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    parts = {"tokenizer": tokenizer(), "text_encoder": transformers.UMT5EncoderModel(text), "scheduler": scheduler}
    diffusers.WanPipeline(**parts, transformer=None, vae=None).save_pretrained(folder)
    with torch.device("meta"):
        models = {
            "transformer": diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30),
            "vae": AutoencoderKLWan(),
        }
    for name, model in models.items():
        model.save_config(folder / name)
        write_sparse(folder / name / WEIGHTS, {key: ("BF16", x.shape) for key, x in model.state_dict().items()})
        edit_json(folder / "model_index.json", **{name: ["diffusers", type(model).__name__]})
    return folder
