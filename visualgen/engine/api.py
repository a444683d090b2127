"""The offline API."""

import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, overload

import torch

from visualgen.checkpoint.locate import BUNDLED
from visualgen.checkpoint.reader import FAMILIES, open_checkpoint
from visualgen.config.args import ConfigLike
from visualgen.engine.executor import Executor
from visualgen.engine.output import VisualGenOutput, VisualGenResult, make_output
from visualgen.engine.start import start_engine
from visualgen.errors import GenerationError, GuardrailError, RequestError
from visualgen.files import PathLike
from visualgen.guardrail.policy import Mode, make_policy
from visualgen.models.outputs import OnStep
from visualgen.request.extras import ExtraParam, all_specs_for
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.resolve import defaults_for
from visualgen.request.service import open_service

log = logging.getLogger(__name__)


class VisualGen:
    """Loads `model` (pocket, pocket-4step, pocket-omni, a folder or a Hub id) and warms it up.

    `args` is a VisualGenArgs, a dict or a YAML file. `device` is cpu or cuda. `guardrails` is on,
    required or off; `blocklist` replaces the default word lists; `guardrail_networks` adds NVIDIA's.
    `emulate` runs the attention recipe's arithmetic in plain PyTorch, to preview its quality. `dtype` is
    bfloat16 or float32. `fast` chooses kernels and formats by measuring them, and remembers its choice.
    """

    def __init__(
        self,
        model: PathLike,
        args: ConfigLike = None,
        *,
        device: str | None = None,
        guardrails: Mode = "on",
        blocklist: PathLike | None = None,
        guardrail_networks: bool = False,
        emulate: bool = False,
        dtype: str | None = None,
        fast: bool = False,
    ) -> None:
        policy = make_policy(guardrails, blocklist, guardrail_networks)
        self._service = open_service(model, args, device, policy, emulate, dtype=dtype, fast=fast)
        self._executor: Executor | None = start_engine(self._service)
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # each thread has its own
        self._lock = threading.RLock()  # the VAE keeps state while it runs
        self._background = ThreadPoolExecutor(1, "visualgen")
        self._ids = itertools.count()

    @classmethod
    def supported_models(cls) -> list[str]:
        return [*BUNDLED, *(name for family in FAMILIES for name in family.published)]

    @classmethod
    def pipeline_config(cls, model: PathLike) -> dict[str, Any]:
        """List the keys that `pipeline_config` takes for this model, with their defaults."""
        return dict(open_checkpoint(model).family.pipeline_config)

    @property
    def default_params(self) -> VisualGenParams:
        """A new object that holds the defaults for video."""
        defaults = defaults_for(self._service.checkpoint, "video")
        return VisualGenParams(
            **dict(defaults.shape),
            **defaults.model_dump(include={"frame_rate", "num_inference_steps", "guidance_scale"}),
            max_sequence_length=self._service.checkpoint.longest_prompt,
            extra_params={key: spec.default for key, spec in self.extra_param_specs.items()},
        )

    @property
    def extra_param_specs(self) -> dict[str, ExtraParam]:
        return all_specs_for(self._service.checkpoint)

    @overload
    def generate(
        self, inputs: str, params: VisualGenParams | None = None, *, on_step: OnStep | None = None
    ) -> VisualGenOutput: ...
    @overload
    def generate(
        self, inputs: list[str], params: VisualGenParams | None = None, *, on_step: OnStep | None = None
    ) -> list[VisualGenOutput]: ...
    def generate(
        self, inputs: str | list[str], params: VisualGenParams | None = None, *, on_step: OnStep | None = None
    ) -> Any:
        """One prompt gives one output, or raises. A list gives a list, whose failed items carry `error`.

        `on_step` gets an object with `number`, `total`, `sigma` and `preview()` after each step.
        """
        work = self._prepare(next(self._ids), inputs, params, on_step)
        return work()

    def generate_async(
        self, inputs: str | list[str], params: VisualGenParams | None = None, *, on_step: OnStep | None = None
    ) -> VisualGenResult[Any]:
        """As `generate`, on a background thread. Bad parameters still raise here."""
        request_id = next(self._ids)
        work = self._prepare(request_id, inputs, params, on_step)
        return VisualGenResult(request_id, self._background.submit(work))

    def shutdown(self) -> None:
        """Finish what was submitted, then free the weights."""
        self._background.shutdown()
        with self._lock:
            if self._executor:
                self._executor.close()
            self._executor = None
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _prepare(
        self, request_id: int, inputs: str | list[str], params: VisualGenParams | None, on_step: OnStep | None
    ) -> Callable[[], Any]:
        """Check and admit a request now, and return the call that runs it."""
        if isinstance(params, list):
            raise NotImplementedError("params cannot be a list: call generate once for each")
        if not isinstance(params, VisualGenParams | None):
            raise RequestError(f"params must be a VisualGenParams (got {type(params).__name__})")
        prompts = inputs if isinstance(inputs, list) else [inputs]
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise RequestError("a prompt must be a string; pass a JSON prompt through json.dumps")
        self._running()
        params = params or VisualGenParams()
        if isinstance(inputs, str):
            plan = self._service.admit(inputs, params)
            return lambda: self._run(request_id, plan, on_step)
        plans = [self._admit_item(prompt, params) for prompt in prompts]
        return lambda: [self._run_item(request_id, plan, on_step) for plan in plans]

    def _admit_item(self, prompt: str, params: VisualGenParams) -> Plan | GuardrailError:
        try:
            return self._service.admit(prompt, params)
        except GuardrailError as error:  # one blocked prompt must not cost the rest of its list
            return error

    def _running(self) -> Executor:
        if self._executor is None:
            raise GenerationError("this VisualGen has been shut down")
        return self._executor

    def _run(self, request_id: int, plan: Plan, on_step: OnStep | None) -> VisualGenOutput:
        with self._lock, torch.cuda.device(self._gpu):
            outputs, receipt = self._running().run(plan, on_step)
        for warning in receipt.warnings:
            log.warning("%s", warning)
        return make_output(request_id, outputs, receipt.to_json())

    def _run_item(self, request_id: int, plan: Plan | GuardrailError, on_step: OnStep | None) -> VisualGenOutput:
        if isinstance(plan, GuardrailError):
            return VisualGenOutput(request_id, error=str(plan))
        try:
            return self._run(request_id, plan, on_step)
        except (GenerationError, GuardrailError) as error:
            return VisualGenOutput(request_id, error=str(error))
