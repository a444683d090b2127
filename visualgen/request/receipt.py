"""The receipt: versioned JSON that says what really happened. docs/reference/receipts.md describes the format."""

import dataclasses
import json
import time
import uuid
from collections.abc import Callable
from typing import Any

from visualgen import __version__
from visualgen.checkpoint.reader import Checkpoint
from visualgen.request.plan import Plan

FORMAT = 1
RECEIPT_HEADER = "X-Receipt-Id"
Receipt = dict[str, Any]


def blank_receipt() -> Receipt:
    """Every key of the format. None means "not known", as when the server is not ours."""
    return {
        "format": FORMAT,
        "id": f"receipt_{uuid.uuid4().hex}",
        "created": int(time.time()),
        "visualgen": __version__,
        **dict.fromkeys(("model", "request", "input_image", "prompt", "runtime", "kernels", "guardrail", "flags")),
        "skipped": None,
        "warnings": [],
        "seconds": {},
    }


def start_receipt(plan: Plan, checkpoint: Checkpoint, fingerprint: str) -> Receipt:
    """All that is known before the model runs."""
    request = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}
    for internal in ("prompt_text", "negative_text", "image", "warnings", "guardrail"):
        del request[internal]
    image = plan.image
    return blank_receipt() | {
        "model": {
            "name": checkpoint.name,
            "revision": checkpoint.location.commit or checkpoint.profile.revision,
            "fingerprint": fingerprint,
            "distilled": checkpoint.distilled,
            "family": checkpoint.family.name,
        },
        "request": {"task": plan.task, **request, "guidance_interval": list(plan.guidance_interval)},
        "input_image": image
        and {"sha256": image.sha256, "size": [*image.size], "crop": [*image.crop], "conversions": [*image.conversions]},
        "guardrail": list(plan.guardrail),
        "warnings": list(plan.warnings),
    }


def embedded_form(receipt: Receipt) -> str:
    """Without what changes from run to run, so that the same request still gives the same file."""
    return json.dumps(receipt | {"id": None, "created": None, "seconds": {}})


class Stopwatch:
    """Writes the seconds since the last lap into a receipt."""

    def __init__(self, receipt: Receipt, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds, self.clock, self.last = receipt["seconds"], clock, clock()

    def lap(self, stage: str) -> None:
        now = self.clock()
        self.seconds[stage], self.last = round(now - self.last, 4), now
