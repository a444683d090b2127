"""Lets a detector that was saved with timm's ResNet, as DETR was, run on transformers' own ResNet.

The two are the same network under different names. This spares users timm and the torchvision that it needs.
"""

from typing import Any

from transformers import ResNetConfig

NARROW = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
WIDE = {"layer_type": "bottleneck", "hidden_sizes": [256, 512, 1024, 2048]}
RESNETS = {
    "resnet18": NARROW | {"depths": [2, 2, 2, 2]},
    "resnet34": NARROW | {"depths": [3, 4, 6, 3]},
    "resnet50": WIDE | {"depths": [3, 4, 6, 3]},
    "resnet101": WIDE | {"depths": [3, 4, 23, 3]},
}
# Within a block, timm's name and transformers' name for each part. Only a bottleneck has a third layer.
BLOCK_PARTS = {
    "conv1": "layer.0.convolution",
    "bn1": "layer.0.normalization",
    "conv2": "layer.1.convolution",
    "bn2": "layer.1.normalization",
    "conv3": "layer.2.convolution",
    "bn3": "layer.2.normalization",
    "downsample.0": "shortcut.convolution",
    "downsample.1": "shortcut.normalization",
}


def replace_timm_resnet(config: Any) -> dict[str, str] | None:
    """Change a detector's config to transformers' ResNet, and return the patterns that rename its weights to suit.

    Any other backbone is left as it is, with None for an answer. So is a dilated ResNet, which transformers lacks.
    """
    backbone = getattr(config, "backbone_config", None)
    if backbone is None or backbone.model_type != "timm_backbone" or backbone.backbone not in RESNETS:
        return None
    is_dilated = getattr(config, "dilation", False) or getattr(backbone, "output_stride", None) not in (None, 32)
    if is_dilated:
        return None
    config.backbone_config = ResNetConfig(
        num_channels=backbone.num_channels, out_indices=list(backbone.out_indices), **RESNETS[backbone.backbone]
    )
    renames = {
        r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
        r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    }
    for stage in range(4):
        for theirs, ours in BLOCK_PARTS.items():
            renames[rf"\.layer{stage + 1}\.(\d+)\.{theirs}\."] = rf".encoder.stages.{stage}.layers.\1.{ours}."
    return renames
