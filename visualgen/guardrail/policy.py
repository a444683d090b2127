"""When a server or an engine applies the guardrail, and what it then tells the user and the receipt."""

import logging
import os
from dataclasses import dataclass
from typing import Any, Literal, get_args

from visualgen.errors import ConfigError, GuardrailError, quote
from visualgen.files import PathLike
from visualgen.guardrail.findings import describe, notes_of
from visualgen.guardrail.matcher import Guardrail

log = logging.getLogger(__name__)

Mode = Literal["on", "required", "off"]
SWITCH = "TRTLLM_DISABLE_COSMOS3_GUARDRAILS"  # trtllm-serve's environment variable
BLOCKED = "Text guardrail blocked prompt"
SHOWN_FINDINGS = 8


def failed(stage: str, error: Exception) -> GuardrailError:
    """Log that a stage could not check a request, and make the error that refuses it."""
    log.error("The guardrail's %s stage failed", stage, exc_info=error)
    return GuardrailError(f"The guardrail's {stage} stage failed, so the request is refused: {error!r}", status=500)


@dataclass(frozen=True)
class Policy:
    guardrail: Guardrail | None  # None: off for every request
    required: bool  # a request cannot opt out
    networks: bool  # NVIDIA's text model and face blur run too

    def applies(self, use_guardrails: bool) -> bool:
        """Say whether a request is checked. Raises GuardrailError if it opts out where it may not."""
        if self.required and not use_guardrails:
            raise GuardrailError("extra_params.use_guardrails cannot be false: guardrails are required here")
        return use_guardrails and self.guardrail is not None

    def screen(self, prompt: str, negative_prompt: str | None) -> dict[str, Any]:
        """Check both prompts, and return the stage's record for the receipt. Raises GuardrailError to refuse."""
        assert self.guardrail
        try:
            findings = self.guardrail.check(prompt, negative_prompt=negative_prompt).findings
        except Exception as error:
            raise failed("blocklist", error) from None
        if findings:
            lines = [describe(finding) for finding in findings[:SHOWN_FINDINGS]]
            if len(findings) > SHOWN_FINDINGS:
                lines.append(f"and {len(findings) - SHOWN_FINDINGS} more")
            lines += notes_of(findings)
            raise GuardrailError(f"{BLOCKED}:" + "".join(f"\n  - {line}" for line in lines))
        lists = self.guardrail._lists
        return {"stage": "blocklist", "lists": lists.name, "entries": lists.size, "sha256": lists.sha256}

    def announce(self, *, toy_model: bool) -> None:
        """Log at start-up what guards the model, and warn if that is too little."""
        if not self.guardrail:
            log.warning("The guardrail is off")
            return
        lists = self.guardrail._lists
        networks = ". NVIDIA's networks run too" if self.networks else ""
        log.info("Guardrail: %s%s", lists.describe(), networks)
        if lists.name == "default" and not self.networks and not toy_model:
            log.warning(
                "This model can draw real people and harm, but only the small default word list guards it. "
                "Pass --blocklist and --guardrail_networks before you serve others"
            )


def make_policy(mode: Mode, blocklist: PathLike | None, networks: bool) -> Policy:
    """Turn the start-up options into a policy. Raises ConfigError if they conflict or the lists cannot be read."""
    if mode not in get_args(Mode):
        raise ConfigError(f"guardrails must be on, required or off (got {quote(mode)})")
    if mode != "off" and os.environ.get(SWITCH) != "1":
        return Policy(Guardrail(blocklist=blocklist), required=mode == "required", networks=networks)
    if mode == "required" or blocklist is not None or networks:
        cause = "guardrails is off" if mode == "off" else f"{SWITCH} is 1"
        raise ConfigError(f"{cause}, which conflicts with a blocklist, guardrail networks or required guardrails")
    return Policy(guardrail=None, required=False, networks=False)
