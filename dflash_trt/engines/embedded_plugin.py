"""Our kernels, compiled ahead of time and stored in the engine, which then runs without Python."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib import import_module
from types import GenericAlias
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from dflash_trt.base.device import find_gpu
from dflash_trt.engines.dtypes import torch_dtype
from dflash_trt.engines.plugin import output_types
from dflash_trt.ops.launch import Kernel, Launch
from dflash_trt.ops.registry import PLUGIN_KERNELS

NAMESPACE = "dflash"


@cache
def register(trt: Any) -> None:
    """Define our kernels as plugins, once. Only the builder needs this, and it refuses a second definition."""
    api = import_module(f"{trt.__name__}.plugin")
    for kernel in PLUGIN_KERNELS:
        parameters = {f"given_{name}": api.TensorDesc for name in kernel.inputs}  # since a field may have that name
        # Releases before 11.4 turn a field into a float in a way that NumPy 2.4 refuses, and leave an array alone.
        parameters |= dict.fromkeys(kernel.fields(), npt.NDArray[np.float32])
        outputs = GenericAlias(tuple, (api.TensorDesc,) * len(kernel.outputs))
        describe = _with_signature(partial(_describe_outputs, trt, api, kernel), parameters, outputs)
        api.register(f"{NAMESPACE}::{kernel.name}")(describe)
        compiled = GenericAlias(tuple, (str | bytes, str | bytes, api.KernelLaunchParams, api.SymExprs))
        parameters |= {"outputs": outputs, "tactic": int}
        api.aot_impl(f"{NAMESPACE}::{kernel.name}")(
            _with_signature(partial(_kernel, api, kernel), parameters, compiled)
        )


def _with_signature(function: Callable[..., Any], parameters: dict[str, Any], result: Any) -> Callable[..., Any]:
    """Wrap a function in those annotations, from which TensorRT learns a plugin's inputs and fields.

    It passes the fields by name to one function and by position to the other. `function` gets all in order.
    """
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    listed = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in parameters.items()]
    signature = inspect.Signature(listed, return_annotation=result)

    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(signature.bind(*arguments, **keywords).args)

    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = parameters | {"return": result}
    return call


def _plan(kernel: Kernel[Any], arguments: Sequence[Any]) -> Launch:
    count = len(kernel.inputs)
    shapes = [
        [size.constant_value() if axis and size.is_constant else size for axis, size in enumerate(tensor.shape_expr)]
        for tensor in arguments[:count]
    ]
    fields = {name: value.item() for name, value in zip(kernel.fields(), arguments[count:], strict=False)}
    return kernel.planned(fields, shapes)


def _describe_outputs(trt: Any, api: Any, kernel: Kernel[Any], arguments: Sequence[Any]) -> tuple[Any, ...]:
    inputs = arguments[: len(kernel.inputs)]
    dtypes = output_types(trt, kernel, [tensor.dtype for tensor in inputs])
    # TensorRT first asks with placeholders for the shapes, and wants only the types.
    is_placeholder = inputs[0].shape_expr[0].is_fake
    shapes = [inputs[0].shape_expr] * len(kernel.outputs) if is_placeholder else _plan(kernel, arguments).output_shapes
    return tuple(api.from_shape_expr(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True))


def _kernel(api: Any, kernel: Kernel[Any], arguments: Sequence[Any]) -> tuple[str, str, Any, Any]:
    planned, gpu = _plan(kernel, arguments), find_gpu()
    assert gpu is not None, "full TensorRT builds only for the GPU at hand"
    model_type = kernel.model_type_among(arguments)
    inputs, outputs = (
        [dtype or torch_dtype(model_type.dtype) for dtype in side.values()] for side in (kernel.inputs, kernel.outputs)
    )
    fixed_sizes = [size if isinstance(size, int) else None for size in planned.sizes.values()]
    parameters = (*inputs, *fixed_sizes, *outputs)
    name, ptx, shared_bytes = _compiled(
        gpu.sm, kernel, parameters, tuple(planned.constants.items()), tuple(planned.options.items())
    )
    launch = api.KernelLaunchParams()
    launch.block_x, launch.shared_mem = 32 * planned.warps, shared_bytes
    for axis, size in zip("xyz", planned.grid, strict=False):
        setattr(launch, f"grid_{axis}", size)
    return name, ptx, launch, api.SymIntExprs.from_tuple([api.SymInt32(size) for size in planned.sizes.values()])


@lru_cache(maxsize=64)  # most layers have the same
def _compiled(
    sm: int,
    kernel: Kernel[Any],
    parameters: tuple[torch.dtype | int | None, ...],
    constants: tuple[tuple[str, Any], ...],
    options: tuple[tuple[str, int], ...],
) -> tuple[str, str, int]:
    from dflash_trt.ops import compiling

    done = compiling.compile_for(sm, kernel.function, list(parameters), dict(constants), dict(options))
    ptx = compiling.without_scratch_parameters(done.asm["ptx"], len(parameters))
    return done.metadata.name, ptx, done.metadata.shared
