"""From a file that visualgen made back to the request that made it."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError

from visualgen.errors import RequestError, quote
from visualgen.files import decode, parse_json, read_bytes
from visualgen.media.images import MAX_IMAGE_BYTES, NOTE_KEY, is_video, open_image, portable_image
from visualgen.request.params import Positive
from visualgen.request.prompts import TEXT_RULE, Templates, object_or_none
from visualgen.request.receipt import FORMAT, ReceiptJson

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


class Texts(NamedTuple):
    prompt: str
    negative_prompt: str


class Wording(BaseModel):
    """The part of a receipt's request that decides which text Cosmos3 reads."""

    prompt: str
    negative_prompt: str
    output_type: str
    width: PositiveInt
    height: PositiveInt
    requested_frames: PositiveInt
    frame_rate: Positive
    guidance_scale: float
    use_duration_template: bool
    use_resolution_template: bool
    text_rule: Literal[1, 2] = 1

    def texts(self, rule: int) -> Texts:
        """What the model reads under that rule. Without guidance it reads no negative prompt."""
        templates = Templates(
            self.output_type,
            self.width,
            self.height,
            self.requested_frames,
            self.frame_rate,
            duration=self.use_duration_template,
            resolution=self.use_resolution_template,
        )
        if rule == 1:
            prompt = prompt_by_rule_1(self.prompt, templates)
            negative = plain_by_rule_1(self.negative_prompt, templates)
        else:
            prompt = templates.prompt(self.prompt)
            negative = templates.plain(self.negative_prompt)
        return Texts(prompt, self.negative_prompt if self.guidance_scale == 1 else negative)


def plain_by_rule_1(text: str, templates: Templates) -> str:
    """Release 1 stripped the text and ended it with a full stop, even with both templates off."""
    return templates.with_sentences(text.strip().rstrip("."))


def prompt_by_rule_1(text: str, templates: Templates) -> str:
    """Release 1 wrote the request's length and size over a JSON prompt's own."""
    document = object_or_none(text)
    if document is None:
        return plain_by_rule_1(text, templates)
    keys = templates.json_keys()
    if "duration" not in keys:
        document.pop("duration", None)
        document.pop("fps", None)
    return json.dumps(document | keys)


class Original(BaseModel):
    """What a replay needs of a receipt."""

    model: Model
    runtime: Runtime
    kernels: dict[str, str]
    request: dict[str, Any]
    guardrail: list[dict[str, Any]]
    input_image: dict[str, Any] | None

    def request_today(self) -> dict[str, Any]:
        """The request that gives the model the same text today.

        If the rule has changed what it would read, the finished text is sent with both templates off, which
        passes it on untouched.
        """
        wording = Wording.model_validate(self.request)
        then = wording.texts(wording.text_rule)
        if self.model.family != "Cosmos3" or then == wording.texts(TEXT_RULE):
            return self.request
        return self.request | then._asdict() | {"use_duration_template": False, "use_resolution_template": False}

    def read_other_text(self, receipt: ReceiptJson) -> bool:
        """Whether a replay's model read another text than the original's, as on a server of an older release."""
        if self.model.family != "Cosmos3" or receipt["model"] is None:
            return False
        then = Wording.model_validate(self.request)
        now = Wording.model_validate(receipt["request"])
        return then.texts(then.text_rule) != now.texts(now.text_rule)

    def fields(self) -> dict[str, Any]:
        """For `VisualGenParams`, or for the client."""
        request = self.request_today()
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

    def differences(self, receipt: ReceiptJson) -> Iterator[str]:
        """What may have changed the pixels."""
        model = receipt["model"] or {}
        runtime = receipt["runtime"] or {}
        kernels = receipt["kernels"] or {}
        usual_vae = "plain" if kernels else None  # a receipt names the VAE's kernel only if it is not the usual one
        for name, then, now in (
            ("model's fingerprint", self.model.fingerprint, model.get("fingerprint")),
            ("attention kernel", self.kernels.get("attention"), kernels.get("attention")),
            ("linear kernel", self.kernels.get("linear"), kernels.get("linear")),
            ("VAE kernel", self.kernels.get("vae", "plain"), kernels.get("vae", usual_vae)),
            ("adapter", self.kernels.get("lora"), kernels.get("lora")),
            ("face blur", blur_of(self.guardrail), blur_of(receipt["guardrail"] or [])),
            ("device", self.runtime.device, runtime.get("device")),
            ("torch version", self.runtime.torch, runtime.get("torch")),
        ):
            if then != now:
                yield f"the {name} was {quote(then)} and is now {quote(now or 'unknown')}, so pixels may differ"
        if self.read_other_text(receipt):
            yield "the server turns a prompt into the model's text by another rule, so the picture may differ"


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
        Wording.model_validate(original.request)
        return original
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"cannot replay {path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except ValueError as error:
        raise RequestError(f"cannot replay {path}: {error}") from None
