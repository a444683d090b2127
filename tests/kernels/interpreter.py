"""Mends Triton's interpreter, whose narrow floats are wrong. tests/conftest.py switches it on.

It misrounds to e4m3 and bf16, reads e4m3's NaN as 480, and multiplies bf16 as integers. Torch's casts stand in.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

NARROW = {tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8), tl.bfloat16: (torch.bfloat16, torch.uint16)}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def widen(handle):
    if handle.dtype.scalar not in NARROW:
        return handle.data
    return torch.tensor(handle.data).view(NARROW[handle.dtype.scalar][0]).float().numpy()


def narrow(values, dtype):
    floats, bits = NARROW[dtype]
    values = torch.tensor(values).float()
    return (values.clamp(-448, 448) if dtype == tl.float8e4nv else values).to(floats).view(bits).numpy()


def unpack(codes, scales, format):
    """Block-scaled rows, as float32."""
    if format.name == "E2M1":
        values = E2M1[np.stack([codes & 15, codes >> 4], axis=-1)].reshape(len(codes), -1)
    else:
        values = torch.tensor(codes).view(torch.float8_e4m3fn).float().numpy()
    steps = widen(scales) if scales.dtype.scalar == tl.float8e4nv else np.exp2(scales.data - np.float32(127))
    return values * steps.repeat(values.shape[1] // steps.shape[1], axis=1)


def mend(patch):
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, patch_tensor = builder.cast_impl, interpreter._patch_lang_tensor

    def convert(self, source, dtype, *rounding):
        if dtype.scalar in NARROW:
            return handle(narrow(widen(source), dtype.scalar), dtype.scalar)
        return cast(self, handle(widen(source), tl.float32) if source.dtype.scalar in NARROW else source, dtype)

    def dot(self, a, b, start, *precision):
        return handle(np.matmul(widen(a), widen(b), dtype=start.data.dtype) + start.data, start.dtype.scalar)

    def dot_scaled(self, a, a_scales, a_format, b, b_scales, b_format, *rest):
        products = unpack(a.data, a_scales, a_format) @ unpack(b.data.T, b_scales, b_format).T
        return handle(products + rest[-1].data, tl.float32)

    def patch_index(tensor, *scope):  # before Triton 3.9, a loop's bound is read in a way that numpy 2.4 refuses
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    for name, function in dict(cast_impl=convert, create_fp_to_fp=convert, create_dot=dot).items():
        patch.setattr(builder, name, function)
    patch.setattr(builder, "create_dot_scaled", dot_scaled, raising=False)
    patch.setattr(interpreter, "_patch_lang_tensor", patch_index)
