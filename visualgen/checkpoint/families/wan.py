"""Wan 2.1 and 2.2: clips from text or from an image, with one transformer or two."""

from visualgen.checkpoint.family import Family, Files, Heads, Polynomial, Traits
from visualgen.checkpoint.profile import Defaults, Profile, Shape

# Published for Wan 2.1's text-to-video models, by size: without use_ret_steps, and with it.
TEACACHE = {
    "1.3b": (
        (2396.76752, -1311.10545, 201.331979, -8.29855975, 0.137887774),
        (-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664),
    ),
    "14b": (
        (-5784.54975374, 5449.50911966, -1811.16591783, 256.27178429, -13.02252404),
        (-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525),
    ),
}


def find_teacache(name: str) -> tuple[Polynomial, Polynomial] | None:
    """Look up the published coefficients by the size in a model's name."""
    for size, coefficients in TEACACHE.items():
        if size in name.lower():
            return coefficients
    return None


def describe(files: Files) -> Traits:
    """Read a Wan checkpoint's sizes from its JSON, and tell which of the published models it is like."""
    config = files.transformer
    pixels = files.vae.get("scale_factor_spatial") or 8  # diffusers' default
    heads = config.get("num_attention_heads", 40)
    patch = config.get("patch_size", (1, 2, 2))[1]  # of frames, rows and columns
    needs_image = config.get("in_channels") != config.get("out_channels")  # the image comes in as more channels
    is_ti2v = files.index.get("expand_timesteps")  # Wan 2.2 TI2V starts from text or from an image

    if is_ti2v:
        shape = Shape(width=1280, height=704, num_frames=121)
        frame_rate = 24
    else:
        shape = Shape(width=832, height=480, num_frames=81)
        frame_rate = 16
    video = Defaults(shape=shape, num_inference_steps=50, guidance_scale=5.0, frame_rate=frame_rate)
    still = video.model_copy(update={"shape": Shape(width=shape.width, height=shape.height, num_frames=1)})

    teacache = None
    tasks: tuple[str, ...]
    if needs_image:
        tasks = ("image-to-video",)
    elif is_ti2v:
        tasks = ("text-to-image", "text-to-video", "image-to-video")
    else:
        tasks = ("text-to-image", "text-to-video")
        if len(files.denoisers) == 1:
            teacache = find_teacache(files.name)

    return Traits(
        profile=Profile(image=still, video=video),
        tasks=tasks,
        heads=Heads(config.get("attention_head_dim", 128), heads, heads),
        layers=(config.get("num_layers", 40),),
        pixels_per_latent=pixels,
        size_step=max(pixels * patch, 16),
        patch=patch,
        frames_per_latent=files.vae.get("scale_factor_temporal") or 4,
        longest_prompt=512,
        takes_flow_shift="flow_shift" in files.scheduler,
        teacache=teacache,
    )


WAN = Family(
    name="Wan",
    pipelines=("WanPipeline", "WanImageToVideoPipeline"),
    modular_pipelines=(
        "WanModularPipeline",
        "WanImage2VideoModularPipeline",
        "Wan22ModularPipeline",
        "Wan22Image2VideoModularPipeline",
    ),
    describe=describe,
    published=(
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        "Wan-AI/Wan2.1-T2V-14B-Diffusers",
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    ),
    blocks=("blocks",),
    attention="attn1",
    time_embedding=("condition_embedder.time_embedder",),
    retained_time_embedding=("condition_embedder.time_proj",),
    extras=("flow_shift", "guidance_scale_2"),
)
