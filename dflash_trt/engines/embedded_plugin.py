"""Our kernels, compiled ahead of time and stored in the engine, which then runs without Python."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib import import_module
from types import GenericAlias
from typing import Any

import torch

from dflash_trt.bundle.dtypes import torch_dtype
from dflash_trt.engines.plugin import KINDS, Kind
from dflash_trt.kernels.launches import Launch, kernel_named

NAMESPACE = "dflash"


@cache
def register(trt: Any, sm: int) -> None:
    """Only the builder needs this."""
    api = import_module(f"{trt.__name__}.plugin")
    for kind in KINDS:
        parameters = {f"input{index}": api.TensorDesc for index in range(len(kind.types) - kind.outputs)}
        parameters |= dict.fromkeys(kind.fields, float)
        outputs = GenericAlias(tuple, (api.TensorDesc,) * kind.outputs)
        describe = _with_signature(partial(_describe_outputs, trt, api, kind), parameters, outputs)
        api.register(f"{NAMESPACE}::{kind.name}")(describe)
        kernel = GenericAlias(tuple, (str | bytes, str | bytes, api.KernelLaunchParams, api.SymExprs))
        parameters |= {"outputs": outputs, "tactic": int}
        api.aot_impl(f"{NAMESPACE}::{kind.name}")(_with_signature(partial(_kernel, api, kind, sm), parameters, kernel))


def _with_signature(function: Callable[..., Any], parameters: dict[str, Any], result: Any) -> Callable[..., Any]:
    """TensorRT learns a plugin's inputs and attributes from its function's annotations, and calls it by position."""

    def call(*arguments: Any) -> Any:
        return function(arguments)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    listed = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in parameters.items()]
    call.__signature__ = inspect.Signature(listed, return_annotation=result)  # type: ignore[attr-defined]
    call.__annotations__ = parameters | {"return": result}
    return call


def _plan(kind: Kind, arguments: Sequence[Any]) -> Launch:
    count = len(kind.types) - kind.outputs
    shapes = [
        [size.constant_value() if axis and size.is_constant else size for axis, size in enumerate(tensor.shape_expr)]
        for tensor in arguments[:count]
    ]
    return kind.plan(dict(zip(kind.fields, arguments[count:], strict=False)), shapes)


def _describe_outputs(trt: Any, api: Any, kind: Kind, arguments: Sequence[Any]) -> tuple[Any, ...]:
    inputs = arguments[: len(kind.types) - kind.outputs]
    dtypes = kind.output_types(trt, [tensor.dtype for tensor in inputs])
    # TensorRT first asks with placeholders for the shapes, and wants only the types.
    is_placeholder = inputs[0].shape_expr[0].is_fake
    shapes = [inputs[0].shape_expr] * kind.outputs if is_placeholder else [s for s, _ in _plan(kind, arguments).outputs]
    return tuple(api.from_shape_expr(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True))


def _kernel(api: Any, kind: Kind, sm: int, arguments: Sequence[Any]) -> tuple[str, str, Any, Any]:
    planned = _plan(kind, arguments)
    types = [dtype or torch_dtype(arguments[2].dtype) for dtype in kind.types]
    fixed_sizes = [size if isinstance(size, int) else None for size in planned.sizes.values()]
    parameters = (*types[: -kind.outputs], *fixed_sizes, *types[-kind.outputs :])
    name, ptx, shared_bytes = _compiled(
        sm, planned.kernel, parameters, tuple(planned.constants.items()), planned.warps, planned.stages
    )
    launch = api.KernelLaunchParams()
    launch.block_x, launch.shared_mem = 32 * planned.warps, shared_bytes
    for axis, size in zip("xyz", planned.grid, strict=False):
        setattr(launch, f"grid_{axis}", size)
    return name, ptx, launch, api.SymIntExprs.from_tuple([api.SymInt32(size) for size in planned.sizes.values()])


@lru_cache(maxsize=64)  # most layers have the same
def _compiled(
    sm: int,
    kernel: str,
    parameters: tuple[torch.dtype | int | None, ...],
    constants: tuple[tuple[str, Any], ...],
    warps: int,
    stages: int,
) -> tuple[str, str, int]:
    from dflash_trt.kernels import compiling

    options = {"num_warps": warps, "num_stages": stages}
    done = compiling.compile_for(sm, kernel_named(kernel), list(parameters), dict(constants), options)
    ptx = compiling.without_scratch_parameters(done.asm["ptx"], len(parameters))
    return done.metadata.name, ptx, done.metadata.shared
