"""A diffusers pipeline, loaded with the config applied to its denoisers."""

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from accelerate.hooks import add_hook_to_module
from PIL import Image
from torch import Tensor, nn

from visualgen.attention.route import routed, routed_in_graph
from visualgen.checkpoint.index import is_component, is_modular
from visualgen.errors import CheckpointError
from visualgen.models.pipeline import NO_GATES, Pipeline, Setup, accepted_by
from visualgen.models.pretrained import load_whole
from visualgen.models.shards import read_headers
from visualgen.models.step import OnStep
from visualgen.models.stock.ranks import split_tokens
from visualgen.models.stock.request import Request
from visualgen.models.stock.wrappers import Fetch, Rerouted, Stack
from visualgen.models.vae import Autoencoder, to_bytes
from visualgen.models.weights import Loader
from visualgen.request.plan import Plan
from visualgen.request.prompts import cut_warning
from visualgen.request.receipt import ReceiptJson, Stopwatch

GATES = ("to_gate_compress", "to_gate_fine")


class StockPipeline(Pipeline):
    request: Request  # while one runs

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        checkpoint, self.blocks = self.checkpoint, list[nn.Module]()
        parts = {name: self.load_blocks(name) for name in checkpoint.files.denoisers}
        for name in checkpoint.files.encoders:
            parts[name] = load_whole(self.class_of(name), self.folder / name, setup.dtype)
            self.offload.manage(name, [parts[name]])
        # Wan's own recipe keeps its VAE in float32.
        self.autoencoder = (
            Autoencoder(self.folder / "vae", self.device, torch.float32) if checkpoint.has_wan_vae else None
        )
        parts["vae"] = (
            self.autoencoder.vae
            if self.autoencoder
            else load_whole(self.class_of("vae"), self.folder / "vae", setup.dtype)
        )
        self.finish_loading(parts["vae"], self.blocks)
        for name, part in parts.items():
            add_hook_to_module(part, Fetch(self.offload, name))
        names = {task: checkpoint.family.pipelines[task == "image-to-video"] for task in checkpoint.tasks}
        built = {name: self.assemble(getattr(diffusers, name), parts) for name in set(names.values())}
        self.by_task = {task: built[name] for task, name in names.items()}

    def class_of(self, part: str) -> Any:
        library, name = self.checkpoint.files.index[part]
        if not (found := getattr({"diffusers": diffusers, "transformers": transformers}.get(library), name, None)):
            raise CheckpointError(f"model_index.json: {part} is {library}.{name}, which is not installed")
        return found

    def small_parts(self, kind: Any, loaded: Collection[str]) -> dict[str, Any]:
        """A pipeline's tokenizers, scheduler and options. `from_pretrained` finds them only in a model_index.json."""
        found = {}
        for name, entry in accepted_by(kind, self.checkpoint.files.index).items():
            if name in loaded:
                continue
            if is_component(entry):
                found[name] = self.class_of(name).from_pretrained(self.folder / name, local_files_only=True)
            else:
                found[name] = None if entry == [None, None] else entry
        return found

    def assemble(self, kind: Any, parts: dict[str, Any]) -> Any:
        try:
            if is_modular(self.folder):
                stock = kind(**self.small_parts(kind, parts), **parts)
            else:
                stock = kind.from_pretrained(self.folder, local_files_only=True, **parts)
        except (OSError, ValueError, TypeError) as error:
            raise CheckpointError(f"cannot load the pipeline in {self.folder}: {error}") from None
        stock.set_progress_bar_config(disable=True)
        return stock

    def load_blocks(self, name: str) -> Any:
        family, kind, entries = self.checkpoint.family, self.class_of(name), read_headers(self.folder / name)
        with init_empty_weights(include_buffers=False):
            model = kind(**accepted_by(kind, self.checkpoint.files.denoisers[name])).eval()
        vsa, heads = self.kernels.get("sparse") == "vsa", self.checkpoint.heads
        gates = [
            key.removesuffix(".weight") for key in entries if key.endswith(tuple(f"{each}.weight" for each in GATES))
        ]
        for gate in gates if vsa else ():
            width = heads.size * heads.queries
            model.set_submodule(gate, nn.Linear(width, width, f"{gate}.bias" in entries, device="meta"))
        if vsa != bool(gates):
            self.warnings.append(NO_GATES if vsa else "the checkpoint was trained for VSA, and runs without it")

        def wide(key: str) -> bool:
            return any(part in key.split(".") for part in kind._keep_in_fp32_modules or ())

        def unused(key: str) -> bool:
            return any(part in key for part in (*(kind._keys_to_ignore_on_load_unexpected or ()), *GATES * (not vsa)))

        def dtype_of(key: str) -> torch.dtype:
            return torch.float32 if wide(key) else self.setup.dtype

        loader = Loader(
            entries, self.device, dtype_of, lambda key, x: self.offload.place(name, x), never_quantized=wide
        )
        self.load_denoiser(name, model, loader, unused)
        loaded = model.state_dict().keys()
        for buffer in (each for key, each in model.named_buffers() if key not in loaded):
            buffer.data = self.offload.place(name, buffer.data)
        self.offload.manage(name, [model], placed=True)
        if self.setup.mesh.ulysses.size > 1:
            split_tokens(model, self.setup.mesh, self.device)
        first = 0
        for blocks in family.blocks:
            stack = Stack(getattr(model, blocks), first, lambda *arguments: self.request.through(*arguments))
            setattr(model, blocks, nn.ModuleList([stack]))
            first = stack.layers.stop
            for block in stack.blocks:
                self.reroute(block)
        model.forward = partial(self.call_denoiser, name, model, model.forward)
        return model

    def reroute(self, block: nn.Module) -> None:
        name, attend = self.checkpoint.family.attention, routed_in_graph if self.setup.compiled else routed
        gates = [module for gate in GATES for key, module in block.named_modules() if key.endswith(gate)]
        setattr(block, name, Rerouted(block.get_submodule(name), attend, gates))
        self.blocks.append(block)

    def call_denoiser(self, name: str, model: nn.Module, forward: Any, **arguments: Any) -> tuple[Tensor]:
        return self.request.call(name, model, forward, arguments)

    def count_tokens(self, stock: Any, plan: Plan, receipt: ReceiptJson) -> None:
        tokenizer = getattr(stock, self.checkpoint.family.tokenizer)
        texts = {"prompt": plan.prompt_text, "negative_prompt": plan.negative_text}
        counts = {name: len(tokenizer(text, verbose=False).input_ids) for name, text in texts.items()}
        receipt["prompt"] = {"tokens": min(counts["prompt"], plan.max_sequence_length), "understood": None}
        for name, count in counts.items():
            receipt["warnings"] += cut_warning(name, count - plan.max_sequence_length, plan.max_sequence_length)

    def arguments(self, stock: Any, plan: Plan) -> dict[str, Any]:
        family, guided = (
            self.checkpoint.family,
            self.checkpoint.guidance == "negative prompt" and plan.guidance_scale > 1,
        )
        offered = {name: getattr(plan, name) for name in ("width", "height", "num_frames", "guidance_scale_2")}
        offered["image"] = plan.image and Image.fromarray(plan.image.pixels)
        return {name: value for name, value in offered.items() if name in inspect.signature(stock).parameters} | {
            "prompt": plan.prompt_text,
            "negative_prompt": plan.negative_text if guided else None,
            family.guidance_argument: plan.guidance_scale,
            "num_inference_steps": plan.num_inference_steps,
            "max_sequence_length": plan.max_sequence_length,
            "generator": torch.Generator().manual_seed(plan.seed),  # on the CPU: every device gets the same noise
            "output_type": "latent" if self.autoencoder else "pt",
            **family.pipeline_config,
            **self.setup.args.pipeline_config,
        }

    @torch.no_grad()
    def generate(self, plan: Plan, receipt: ReceiptJson, on_step: OnStep | None = None) -> Tensor:
        stock = self.by_task[plan.task]
        shift = {"flow_shift": plan.flow_shift} if self.checkpoint.takes_flow_shift else {}
        stock.scheduler = type(stock.scheduler).from_config(self.checkpoint.files.scheduler, **shift)
        request = self.request = Request(self, stock, plan, Stopwatch(receipt, self.clock), on_step)
        self.count_tokens(stock, plan, receipt)
        try:
            with stock.vae.encoder.register_forward_pre_hook(lambda *_: request.finished("read_prompt")):
                out = stock(**self.arguments(stock, plan), callback_on_step_end=request.end_step, return_dict=False)[0]
        finally:
            del self.request
        request.denoising.report(receipt, request.keys)
        self.offload.use("vae")
        if self.autoencoder:
            frames = self.autoencoder.decode(out, receipt)
        else:
            frames = to_bytes(2 * out.float().transpose(0, 1) - 1)
        request.finished("decode")
        return frames.cpu().contiguous()
