"""What every family's pipeline has: a checkpoint with the config applied to it, and no state of any request."""

import inspect
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from visualgen.attention.select import Kernel
from visualgen.attention.sparse import Context, Sparse, Sparsity
from visualgen.checkpoint.calibration import calibrate
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import SkipSoftmaxAttentionConfig, VisualGenArgs
from visualgen.config.quantization import Scheme, StepPolicy, asked_scheme, choose_scheme, vae_scheme
from visualgen.errors import ConfigError, quote
from visualgen.execution.rules import offload_stages
from visualgen.kernels.dense import dense_attention
from visualgen.models.device import compiler_problem
from visualgen.models.step import OnStep
from visualgen.models.weights import Loader
from visualgen.optimize.caches import Cache
from visualgen.optimize.convolution import quantize_convolutions
from visualgen.optimize.graphs import make_graphs
from visualgen.optimize.linear import QuantizedLinear, describe_kernels, settle_kernels
from visualgen.optimize.lora import read_adapter
from visualgen.optimize.offload import Offload
from visualgen.parallel.mesh import Mesh
from visualgen.request.plan import Plan
from visualgen.request.receipt import ReceiptJson

log = logging.getLogger(__name__)

NO_GATES = "the checkpoint has no VSA gates, so only the fine stage runs, on weights that were not trained for it"


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    args: VisualGenArgs = field(default_factory=VisualGenArgs)
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    kernel: Kernel = field(default_factory=lambda: Kernel("sdpa", dense_attention))
    mesh: Mesh = field(default_factory=Mesh)
    compiled: bool = False


def accepted_by(kind: Any, config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key in inspect.signature(kind.__init__).parameters}


class Pipeline(ABC):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.checkpoint, self.device, args = setup, setup.checkpoint, setup.device, setup.args
        self.folder = self.checkpoint.location.with_weights()
        self.offload = Offload(offload_stages(args, self.checkpoint), self.device, args.cpu_offload_config.pin_memory)
        self.graphs = make_graphs(args, self.checkpoint, self.device)
        self.kernels = {"attention": setup.kernel.name}
        self.warnings = [setup.kernel.fallback] * bool(setup.kernel.fallback)  # for every receipt
        self.quantized: list[QuantizedLinear] = []
        self.policies: dict[str, StepPolicy | None] = {}  # by denoiser
        # Measuring tools swap these four.
        self.attention = setup.kernel.run
        self.sparsity = {name: self.find_sparsity(name) for name in self.checkpoint.files.denoisers}
        self.watch: Callable[[Context, Sparse], object] | None = None
        self.make_cache: Callable[[str], Cache] | None = None

    @abstractmethod
    def generate(self, plan: Plan, receipt: ReceiptJson, on_step: OnStep | None = None) -> Tensor:
        """uint8 frames (T, H, W, 3)."""

    def find_sparsity(self, denoiser: str) -> Sparsity | None:
        if (config := self.setup.args.attention_config.sparse_attention_config) is None:
            return None
        self.kernels["sparse"] = config.algorithm
        if not isinstance(config, SkipSoftmaxAttentionConfig):
            return self.setup.kernel.sparsity(config)
        config, dense_layers = calibrate(config, self.checkpoint, denoiser)
        if (config.threshold_scale_factor or 0) <= 0 or config.disabled_until_timestep == 0:
            self.warnings.append(
                f"skip_softmax leaves {denoiser} dense: it has no positive threshold, or a cutoff of 0"
            )
        return self.setup.kernel.sparsity(config, dense_layers)

    def load_denoiser(self, name: str, model: nn.Module, loader: Loader, unused: Callable[[str], bool]) -> None:
        """With the config's weight format and adapter."""
        args, lora = self.setup.args, self.setup.args.runtime_lora_config
        shapes = {
            layer: module.weight.shape
            for layer, module in model.named_modules()
            if isinstance(module, nn.Linear) and not unused(f"{layer}.")
        }
        if lora and name in (lora.target_components or [name]):
            adapter = read_adapter(lora, name, shapes, self.checkpoint)
            loader.deltas, self.kernels["lora"] = adapter.deltas, adapter.digest
            self.warnings += adapter.warnings
            log.info("Fusing a LoRA into %d layers of %s", len(adapter.deltas), name)
        scheme = loader.scheme = choose_scheme(args.quant_config, self.checkpoint.files.denoisers[name])
        self.policies[name] = scheme.policy if scheme else None
        self.warn_of_unmatched("quant_config", asked_scheme(args.quant_config), name, shapes)
        loader.load(model, unused)
        layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
        if scheme and not layers:
            raise ConfigError(f"quant_config: {scheme.algo} is left with no layer of {name} to quantize")
        self.quantized += layers

    def warn_of_unmatched(self, section: str, scheme: Scheme | None, component: str, layers: Collection[str]) -> None:
        for pattern in scheme.unmatched(layers) if scheme else ():
            self.warnings.append(f"{section}: {quote(pattern)} matches no layer of {component}, so it spares nothing")

    def finish_loading(self, vae: nn.Module, blocks: Iterable[nn.Module]) -> None:
        if scheme := vae_scheme(self.setup.args.vae_config.quant_conv_config):
            self.warn_of_unmatched("vae_config.quant_conv_config", scheme, "vae", dict(vae.named_modules()))
            if not (count := quantize_convolutions(vae, scheme)):
                raise ConfigError("vae_config.quant_conv_config: no convolution is left to quantize")
            self.kernels["vae"] = "emulated-nvfp4"
            self.warnings.append(f"NVFP4 arithmetic is emulated in {count} convolutions of the VAE: it is slower")
        self.offload.manage("vae", [vae])
        if self.device == "cuda" and self.quantized and (problem := compiler_problem(self.device)):
            self.warnings.append(f"quantized layers run uncompiled, and so slower than bfloat16, as {problem}")
            for layer in self.quantized:
                layer.compiling = "never"
        self.warnings += settle_kernels(self.quantized, self.device, self.setup.dtype)
        name, warnings = describe_kernels(self.quantized)
        self.kernels |= {"linear": name} if name else {}
        self.warnings += warnings
        # One graph for all lengths. With one for each, a request's rounding would depend on those before it.
        for block in blocks if self.setup.compiled else ():
            block.compile(fullgraph=self.setup.args.torch_compile_config.enable_fullgraph, dynamic=True)

    def report_kernels(self, plan: Plan, receipt: ReceiptJson) -> None:
        """Name the kernels that this request runs on. A step policy keeps some steps, or all, off the fast one."""
        receipt["kernels"] = dict(self.kernels)
        receipt["warnings"] += self.warnings
        policy = self.policies.get("transformer")
        steps = plan.num_inference_steps
        exact = sum(policy.exact(step, steps) for step in range(steps)) if policy else 0
        if exact == 0:
            return
        slow_kernel = "+".join(sorted({f"weights-{layer.algo.lower()}" for layer in self.quantized}))
        if exact < steps:
            receipt["kernels"]["linear_policy"] = f"{slow_kernel} in {exact} of {steps} steps"
            return
        receipt["kernels"]["linear"] = slow_kernel
        receipt["warnings"].append(
            f"the checkpoint's step policy keeps the inputs unrounded in all {steps} steps, "
            "so its narrow weights save memory but no time"
        )

    def keep_inputs_exact(self, exact: bool) -> None:
        """A checkpoint's step policy sets this before each call, so nothing carries over."""
        for layer in self.quantized:
            layer.exact_inputs = exact

    def clock(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()
