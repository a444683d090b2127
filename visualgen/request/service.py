"""A model with its config, checked as far as can be without torch.

The server's HTTP process and the Python API both start here, so they refuse the same things.
"""

import dataclasses
import os
from dataclasses import dataclass

from visualgen.checkpoint.fingerprint import adapter_fingerprint, fingerprint
from visualgen.checkpoint.locate import BUNDLED
from visualgen.checkpoint.reader import Checkpoint, open_checkpoint
from visualgen.config.args import ConfigLike, VisualGenArgs, load_config
from visualgen.errors import ConfigError, quote
from visualgen.execution.rules import refuse_incompatible, refuse_unsupported
from visualgen.files import PathLike
from visualgen.guardrail.policy import Policy
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.resolve import resolve


@dataclass(frozen=True)
class Service:
    checkpoint: Checkpoint
    args: VisualGenArgs
    device: str | None  # None: CUDA if torch finds it
    policy: Policy
    emulate: bool = False

    @property
    def torchrun_rank(self) -> int | None:
        """This process's, if torchrun started it as one of the config's ranks."""
        launched = "TORCHELASTIC_RUN_ID" in os.environ and self.args.parallel_config.ranks > 1
        return int(os.environ["RANK"]) if launched else None

    def fingerprint(self) -> str:
        model, lora = fingerprint(self.checkpoint.location), self.args.runtime_lora_config
        return f"{model}+{adapter_fingerprint(lora)}" if lora else model

    def admit(self, prompt: str, params: VisualGenParams) -> Plan:
        plan = resolve(prompt, params, self.checkpoint, self.args.parallel_config)
        if self.policy.applies(plan.use_guardrails):
            return dataclasses.replace(
                plan, guardrail=(self.policy.screen(plan.prompt, params.negative_prompt and plan.negative_prompt),)
            )
        asked = (params.extra_params or {}).get("use_guardrails")
        idle = ("use_guardrails has no effect, as the guardrail was turned off at start-up",) if asked else ()
        return dataclasses.replace(plan, use_guardrails=False, warnings=plan.warnings + idle)


def asked_device(device: str | None) -> str | None:
    if (device := device or os.environ.get("VISUALGEN_DEVICE") or None) not in ("cpu", "cuda", None):
        raise ConfigError(f"the device must be cpu or cuda (got {quote(device)}); CUDA_VISIBLE_DEVICES picks the GPU")
    return device


def open_service(
    model: PathLike, config: ConfigLike, device: str | None, policy: Policy, emulate: bool = False
) -> Service:
    args = load_config(config)
    device = asked_device(device) or ("cpu" if model in BUNDLED else None)
    refuse_unsupported(args, device)
    checkpoint = open_checkpoint(model, args.revision)
    refuse_incompatible(args, checkpoint)
    return Service(checkpoint, args, device, policy, emulate)
