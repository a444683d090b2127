"""Loads and runs the scorers' pretrained networks. It imports torch, so the scorers import it only when they run."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForObjectDetection
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from visualgen.checkpoint.locate import download, is_hub_id, one_line
from visualgen.device import choose_device
from visualgen.errors import CheckpointError, quote
from visualgen.request.service import asked_device
from visualgen.scorers.backbones import replace_timm_resnet

BATCH = 8  # frames that are embedded at once
SQUARE = 448  # pixels on a side: more than the networks take, so that their own processors have the last word
LOADING = threading.Lock()  # threads that want one network at the same moment must not each load it


class Embedder:
    """A network that turns a picture into a vector, such as DINOv2."""

    def __init__(self, model: str, device: str) -> None:
        folder = find_folder(model)
        with loading(model, "an image encoder"):
            self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
            network, missing = load_weights(AutoModel, folder)
            # A classifier's checkpoint has no weights for the bare network's pooler, which is then passed over.
            pooler = {name for name in missing if name.startswith("pooler.")}
            refuse_missing(missing - pooler)
        self.has_pooler = not pooler
        self.network = getattr(network, "vision_model", network).to(device)  # CLIP has a half for text too
        self.device = device

    @torch.inference_mode()
    def embed(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        """Return a float32 vector of length one for each frame."""
        # The processor would keep only the middle of a wide frame, and things happen at its sides too.
        whole = {}
        if getattr(self.processor, "do_center_crop", False):
            whole = {"do_center_crop": False, "size": dict(self.processor.crop_size)}
        vectors = []
        for start in range(0, len(frames), BATCH):
            squares = [Image.fromarray(frame).resize((SQUARE, SQUARE)) for frame in frames[start : start + BATCH]]
            pixels = self.processor(images=squares, return_tensors="pt", **whole)["pixel_values"]
            output = self.network(pixel_values=pixels.to(self.device))
            pooled = output.get("pooler_output") if self.has_pooler else None
            vectors.append(output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1))
        return F.normalize(torch.cat(vectors), dim=1).cpu().numpy()


class Detector:
    """A network that finds objects of a fixed list of classes, such as DETR."""

    def __init__(self, model: str, device: str) -> None:
        folder = find_folder(model)
        with loading(model, "an object detector"):
            self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            renames = replace_timm_resnet(config)
            network, missing = load_weights(AutoModelForObjectDetection, folder, config=config, key_mapping=renames)
            refuse_missing(missing)
        self.network = network.to(device)
        self.device = device
        self.classes: dict[int, str] = dict(config.id2label)

    @torch.inference_mode()
    def confidence(self, frame: np.ndarray, classes: Sequence[int]) -> float:
        """Return the score of the surest detection of any of these classes, or 0 if there is none."""
        inputs = self.processor(images=Image.fromarray(frame), return_tensors="pt").to(self.device)
        (found,) = self.processor.post_process_object_detection(self.network(**inputs), threshold=0.0)
        detections = zip(found["scores"].tolist(), found["labels"].tolist(), strict=True)
        return max((score for score, label in detections if label in classes), default=0.0)


def get_embedder(model: str, device: str) -> Embedder:
    """Return this process's one copy of an embedder, after loading it if need be."""
    with LOADING:
        return load_once(Embedder, model, resolve_device(device))


def get_detector(model: str, device: str) -> Detector:
    """Return this process's one copy of a detector, after loading it if need be."""
    with LOADING:
        return load_once(Detector, model, resolve_device(device))


@cache
def load_once(kind: Any, model: str, device: str) -> Any:
    return kind(model, device)


def resolve_device(device: str) -> str:
    return choose_device(asked_device(None if device == "auto" else device))


def find_folder(model: str) -> Path:
    """Find the model's folder, after downloading it if `model` is a Hub id."""
    if is_hub_id(model):
        folder = download(model, None, ["*config.json", "model*.safetensors*"])
        if not any(folder.glob("model*.safetensors")):
            folder = download(model, None, ["*config.json", "pytorch_model*.bin*"])
        return folder
    folder = Path(model).expanduser().absolute()
    if not (folder / "config.json").is_file():
        raise CheckpointError(
            f"{quote(model)} is not a model: there is no {folder / 'config.json'}, and it is not a Hub id (owner/name)"
        )
    return folder


@contextmanager
def loading(model: str, kind: str) -> Iterator[None]:
    """Turn any failure to load into a CheckpointError. The caller reads transformers' report, so it is not logged."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # transformers, safetensors and torch share no base class
        raise CheckpointError(f"cannot run {model} as {kind}: {one_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)


def load_weights(auto_class: Any, folder: Path, **options: Any) -> tuple[Any, set[str]]:
    """Load a network in float32. Also return the names of the weights that its files lack."""
    network, report = auto_class.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
    )
    return network, set(report["missing_keys"])


def refuse_missing(missing: set[str]) -> None:
    if missing:  # transformers would fill them with noise
        raise ValueError(f"its weights lack {min(missing)}")
