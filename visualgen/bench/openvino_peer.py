"""OpenVINO's attention, which on a CPU with bfloat16 is faster than torch's. It is timed only if it is installed."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

CONVERTER = "openvino.tools.ovc"
PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}


def import_openvino() -> Any:
    """Import OpenVINO without its model converter, which reports each import to its makers."""
    if "openvino" not in sys.modules:
        sys.modules[CONVERTER] = None  # type: ignore[assignment]
        try:
            importlib.import_module("openvino")
        finally:
            del sys.modules[CONVERTER]
    return sys.modules["openvino"]


def attend(request: Any) -> Tensor:
    return torch.from_numpy(request.infer(share_outputs=True)[0])


def openvino_calls(q: Tensor, k: Tensor, v: Tensor, dtypes: list[str]) -> dict[str, Callable[[], Tensor]]:
    """Compile attention on these tensors in each dtype. They are laid out as OpenVINO likes beforehand, and untimed."""
    if importlib.util.find_spec("openvino") is None:
        return {}
    openvino = import_openvino()
    group = q.shape[1] // k.shape[1]
    arrays = [x.contiguous().numpy() for x in (q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))]
    inputs = [openvino.opset13.parameter(array.shape, array.dtype) for array in arrays]
    model = openvino.Model([openvino.opset13.scaled_dot_product_attention(*inputs)], inputs)
    calls: dict[str, Callable[[], Tensor]] = {}
    for dtype in dtypes:
        settings = {"INFERENCE_PRECISION_HINT": PRECISIONS[dtype], "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        request.set_input_tensors({place: openvino.Tensor(array) for place, array in enumerate(arrays)})
        calls[f"OpenVINO {dtype}"] = partial(attend, request)
    return calls
