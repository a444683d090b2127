"""NVIDIA's two guardrail networks, from the cosmos-guardrail package. Unlike there, an error refuses the request."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from visualgen.errors import ConfigError, GuardrailError
from visualgen.guardrail.findings import NEGATIVE_NOTE
from visualgen.guardrail.policy import BLOCKED, failed
from visualgen.optimize.offload import Offload
from visualgen.request.plan import Plan
from visualgen.request.prompts import default_negative_prompt

TEXT_MODEL = "Qwen/Qwen3Guard-Gen-0.6B"
FACE_WEIGHTS = "nvidia/Cosmos-1.0-Guardrail"
FRAMES_AT_ONCE = 8  # the face filter makes a float32 copy of what it is given


def changed_box(before: np.ndarray, after: np.ndarray) -> list[int]:
    """Return left, top, right and bottom around every pixel that differs, or an empty list if none does."""
    rows, columns = np.nonzero((before != after).any(axis=2))
    if not len(rows):
        return []
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


class Networks:
    """A language model that reads prompts, and a filter that blurs faces."""

    def __init__(self, device: str, offload: Offload) -> None:
        try:
            from cosmos_guardrail.cosmos_guardrail import Qwen3Guard, RetinaFaceFilter
        except Exception as error:  # a torchvision or OpenCV that does not fit raises more than ImportError
            raise ConfigError(
                f'guardrail networks need the extra: pip install ".[nvidia-guardrail]" ({error})'
            ) from None
        try:
            self._text = Qwen3Guard(TEXT_MODEL).to(device)
            self._faces = RetinaFaceFilter(FACE_WEIGHTS).to(device)
        except Exception as error:
            raise ConfigError(
                f"cannot load the guardrail networks from {TEXT_MODEL} and the gated {FACE_WEIGHTS} "
                f"(accept its licence, then `hf auth login`): {error}"
            ) from None
        self._offload = offload
        for name, network in (("text_guardrail", self._text), ("video_guardrail", self._faces)):
            if name in offload.copies:
                offload.manage(name, [network])

    @torch.no_grad()
    def check_text(self, plan: Plan) -> dict[str, Any]:
        """Raise GuardrailError if the text model objects to a prompt. Otherwise return the receipt's entry."""
        self._offload.use("text_guardrail")
        texts = {"prompt": plan.prompt}
        if plan.negative_prompt not in ("", default_negative_prompt()):
            texts["negative_prompt"] = plan.negative_prompt
        for field, text in texts.items():
            try:
                with torch.random.fork_rng():  # the model may sample, and a verdict must not depend on luck
                    torch.manual_seed(0)
                    safe, reason = self._text.extract_label_and_categories(text)  # is_safe() would swallow errors
            except Exception as error:
                raise failed("text-model", error) from None
            if not safe:
                message = f"{BLOCKED}:\n  - {field}: {reason} (rule: text model)"
                if field == "negative_prompt":
                    message += f"\n  - {NEGATIVE_NOTE}"
                raise GuardrailError(message)
        return {"stage": "text-model", "model": TEXT_MODEL}

    def blur_faces(self, frames: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return the frames with faces blurred, and the receipt's entry.

        That lists what was altered, so that a data set can drop a clip that was blurred by mistake.
        """
        self._offload.use("video_guardrail")
        before = frames.numpy()
        try:
            blurred = []
            for start in range(0, len(before), FRAMES_AT_ONCE):
                chunk = before[start : start + FRAMES_AT_ONCE].copy()  # the filter writes in place
                blurred.append(self._faces.postprocess(chunk))
            after = np.concatenate(blurred)
            boxes = [changed_box(old, new) for old, new in zip(before, after, strict=True)]
        except Exception as error:
            raise failed("face-blur", error) from None
        altered = [{"frame": frame, "box": box} for frame, box in enumerate(boxes) if box]
        return torch.from_numpy(after), {"stage": "face-blur", "model": FACE_WEIGHTS, "altered": altered}
