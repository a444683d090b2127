"""Checkpoints of every family as JSON files and stand-ins for weights, the same to the byte on any machine."""

import json
import zipfile

WEIGHTS = "diffusion_pytorch_model.safetensors"
PICKLE = "diffusion_pytorch_model.bin"


def write_files(folder, files):
    """A dict is written as JSON, and a .bin file as a zip archive, which is how torch saves."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            path.write_text(json.dumps(content))
        elif path.suffix == ".bin":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("data/0", content)
        else:
            path.write_bytes(content)
    return folder


def outline(pipeline, transformer=None, *, encoders=(), weights=WEIGHTS, **index):
    """Return the files of a checkpoint, by name."""
    index = {"_class_name": pipeline} | {name: ["transformers", "Encoder"] for name in encoders} | index
    files = {
        "model_index.json": index,
        "README.md": b"a model card",
        "scheduler/scheduler_config.json": {},
        "tokenizer/vocab.txt": b"words",
        "transformer/config.json": transformer or {},
        f"transformer/{weights}": b"transformer",
        "vae/config.json": {},
        f"vae/{weights}": b"vae",
    }
    if "transformer_2" in index:
        files["transformer_2/config.json"] = transformer or {}
        files[f"transformer_2/{weights}"] = b"second transformer"
    for name in encoders:
        files[f"{name}/config.json"] = {}
        files[f"{name}/{weights.removeprefix('diffusion_pytorch_')}"] = name.encode()
    return files


def large_safetensors():
    """Return a file that is too large to be hashed whole."""
    size = 33 << 20
    header = json.dumps({"__metadata__": {}, "a": {"data_offsets": [0, 100]}, "b": {"data_offsets": [100, size]}})
    tensors = bytes(range(251)) * (size // 251 + 1)
    return len(header).to_bytes(8, "little") + header.encode() + tensors[:size]


SECOND = {"transformer_2": ["diffusers", "WanTransformer3DModel"]}
COSMOS3_EXTRAS = {"sound_tokenizer": ["diffusers", "Tokenizer"], "vision_encoder": ["transformers", "Encoder"]}
OUTLINES = {
    "cosmos3": outline("Cosmos3OmniPipeline", **COSMOS3_EXTRAS),
    "cosmos3-pickled": outline("Cosmos3OmniPipeline", weights=PICKLE, **COSMOS3_EXTRAS),
    "wan-two-transformers": outline("WanPipeline", encoders=["text_encoder"], **SECOND),
    "wan-pickled": outline("WanPipeline", encoders=["text_encoder"], weights=PICKLE, **SECOND),
    "wan-image": outline("WanImageToVideoPipeline", encoders=["text_encoder", "image_encoder"])
    | {"image_processor/preprocessor_config.json": {}},
    "flux": outline("FluxPipeline", encoders=["text_encoder", "text_encoder_2"]) | {"tokenizer_2/spiece.model": b"T5"},
    "qwen": outline("QwenImagePipeline", encoders=["text_encoder"]),
}
