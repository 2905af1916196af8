"""Triton's interpreter, made quicker and taught bfloat16, which is what a GPU computes in."""

import os
from importlib.util import find_spec

import ml_dtypes
import numpy as np


def use_the_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from triton.runtime import interpreter

        _patch_once_a_launch(interpreter)
        _add_bfloat16(interpreter)
        # It tests every sum and product of integers for overflow, and then drops the result unless it is debugging.
        interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def _add_bfloat16(interpreter):
    """It holds bfloat16 as integers, and would compute with those. Here it computes in float32 and rounds to even."""
    tl, Handle, builder = interpreter.tl, interpreter.TensorHandle, interpreter.InterpreterBuilder

    def is_bfloat16(value):
        return isinstance(value, Handle) and value.dtype.scalar == tl.bfloat16

    def widened(value):
        return (
            Handle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32) if is_bfloat16(value) else value
        )

    def narrowed(value):
        return Handle(value.data.astype(np.float32).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def in_float32(method, keeps_the_type):
        def compute(self, *operands):
            result = method(self, *map(widened, operands))
            is_narrow = keeps_the_type and is_bfloat16(operands[0]) and result.data.dtype != bool
            return narrowed(result) if is_narrow else result

        return compute

    def converting(method):
        def convert(self, source, to, *rounding):
            if tl.bfloat16 not in (source.dtype.scalar, to.scalar):
                return method(self, source, to, *rounding)
            return narrowed(widened(source)) if to.scalar == tl.bfloat16 else self.cast_impl(widened(source), to)

        return convert

    for name in ("binary_op", "unary_op", "create_fma", "create_dot"):
        setattr(builder, name, in_float32(getattr(builder, name), keeps_the_type=name != "create_dot"))
    for name in ("cast_impl", "create_fp_to_fp"):
        setattr(builder, name, converting(getattr(builder, name)))
    builder.get_bf16 = lambda self, value: narrowed(self.get_fp32(value))


def _patch_once_a_launch(interpreter):
    """It replaces the whole language anew at each call within a kernel. Once a launch is enough."""
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_if_new(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
