"""From a file that visualgen made back to the request that made it."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from visualgen.errors import RequestError
from visualgen.files import decode, parse_json, read_bytes
from visualgen.hints import quote
from visualgen.media.images import MAX_IMAGE_BYTES, NOTE_KEY, is_video, open_image, portable_image
from visualgen.request.receipt import FORMAT, Receipt

MAX_FILE_BYTES = 1 << 30
FIELDS = ("negative_prompt", "width", "height", "seed", "num_inference_steps", "guidance_scale", "max_sequence_length")
EXTRAS = ("output_type", "use_duration_template", "use_resolution_template", "use_system_prompt")
REQUIRED = {"prompt", "requested_frames", "frame_rate", "flow_shift", *FIELDS, *EXTRAS}


def blur_of(stages: list[dict[str, Any]]) -> str:
    return "applied" if any(stage.get("altered") for stage in stages) else "not applied"


class Model(BaseModel):
    name: str
    fingerprint: str
    distilled: bool
    family: str = "Cosmos3"


class Runtime(BaseModel):
    config: dict[str, Any]
    emulate: bool
    device: str
    torch: str


class Original(BaseModel):
    """What a replay needs of a receipt."""

    model: Model
    runtime: Runtime
    kernels: dict[str, str]
    request: dict[str, Any]
    guardrail: list[dict[str, Any]]
    input_image: dict[str, Any] | None

    def fields(self) -> dict[str, Any]:
        """For `VisualGenParams`, or for the client."""
        request = self.request
        fields = {name: request[name] for name in FIELDS} | {"extra_params": {name: request[name] for name in EXTRAS}}
        if not self.model.distilled and self.model.family in ("Cosmos3", "Wan"):
            fields["extra_params"]["flow_shift"] = request["flow_shift"]
        if second := request.get("guidance_scale_2"):
            fields["extra_params"]["guidance_scale_2"] = second
        if request["output_type"] == "video":  # the prompt states the length that was asked for, so that counts
            fields |= {"num_frames": request["requested_frames"], "frame_rate": request["frame_rate"]}
        return fields

    def check_image(self, path: Path | None) -> None:
        if self.input_image is None:
            if path:
                raise RequestError("the original started from no image: drop --image")
            return
        wanted = self.input_image.get("sha256")
        needed = f"the original started from the image with the SHA-256 {quote(wanted)}"
        if path is None:
            raise RequestError(f"{needed}: pass it as --image")
        try:
            data = read_bytes(path, MAX_IMAGE_BYTES)
        except ValueError as error:
            raise RequestError(f"--image: {error}") from None
        # The client sends other formats as PNG, and a receipt hashes what arrived.
        if wanted not in [hashlib.sha256(form).hexdigest() for form in (data, portable_image(data))]:
            raise RequestError(f"{needed}, and {path} is another")

    def differences(self, receipt: Receipt) -> Iterator[str]:
        """What may have changed the pixels."""
        model, runtime = receipt["model"] or {}, receipt["runtime"] or {}
        for name, then, now in (
            ("model's fingerprint", self.model.fingerprint, model.get("fingerprint")),
            ("attention kernel", self.kernels.get("attention"), (receipt["kernels"] or {}).get("attention")),
            ("linear kernel", self.kernels.get("linear"), (receipt["kernels"] or {}).get("linear")),
            ("adapter", self.kernels.get("lora"), (receipt["kernels"] or {}).get("lora")),
            ("face blur", blur_of(self.guardrail), blur_of(receipt["guardrail"] or [])),
            ("device", self.runtime.device, runtime.get("device")),
            ("torch version", self.runtime.torch, runtime.get("torch")),
        ):
            if then != now:
                yield f"the {name} was {quote(then)} and is now {quote(now or 'unknown')}, so pixels may differ"


def find_note(data: bytes) -> str | None:
    if is_video(data):
        from visualgen.media.video import read_note  # PyAV is slow to import

        return read_note(data)
    return (
        decode(data)
        if data.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \r\n\t")[:1] == b"{"
        else open_image(data).info.get(NOTE_KEY)
    )


def read_original(path: Path) -> Original:
    """`path` is a PNG or an MP4 that carries its receipt, or a receipt by itself."""
    try:
        note = find_note(read_bytes(path, MAX_FILE_BYTES))
        receipt = parse_json(note) if note and note.lstrip().startswith("{") else {}
        if "visualgen" not in receipt:
            raise ValueError("it holds no receipt. Only our PNG and MP4 files do, and editors often drop it")
        if receipt.get("format") != FORMAT:
            raise ValueError(
                f"its receipt has format {quote(receipt.get('format'))}, and this visualgen reads {FORMAT}"
            )
        if receipt.get("model") is None:
            raise ValueError("its receipt was written by the client, and lacks the server's defaults")
        original = Original.model_validate(receipt)
        if missing := REQUIRED - original.request.keys():
            raise ValueError(f"its receipt lacks request.{min(missing)}")
        return original
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"cannot replay {path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except ValueError as error:
        raise RequestError(f"cannot replay {path}: {error}") from None
