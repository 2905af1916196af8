"""Which quantised formats TensorRT can run on which GPU."""

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.bundle.quantization import format_of
from dflash_trt.kernels.packed import MatrixFormat
from dflash_trt.models.layers.experts import StackedLinear
from dflash_trt.models.layers.linear import matrices

_FIRST_SM = {"fp8": 89, "fp4": 100}
_RECODED_AS = {"fp8": "int8", "int8": "int8", "fp4": "int4"}


def native_formats(manifest: Manifest, with_plugin: bool) -> list[MatrixFormat]:
    """Those that TensorRT's own operators would have to read. The plugin reads experts in any format."""
    formats = {
        format_of(matrix, manifest.quantization)
        for graph in manifest.graphs
        for matrix in matrices(manifest.module(graph)).values()
        if not (with_plugin and isinstance(matrix, StackedLinear))
    }
    return sorted((format for format in formats if format), key=str)


def obstacle(formats: list[MatrixFormat], sm: int) -> str | None:
    for format in formats:
        if sm < (first := _FIRST_SM.get(format.kind, 0)):
            return (
                f"TensorRT runs {format.kind} weights from sm {first} on, and this is for sm {sm}. Export with "
                f"--quantize {_RECODED_AS[format.kind]}, which recodes them, or run with --backend torch."
            )
    return None


def slowness(formats: list[MatrixFormat]) -> str | None:
    """For these, the builder sets aside room for a 16-bit copy of a matrix."""
    for format in formats:
        if format.group and format.kind != "int4":
            return (
                f"TensorRT is likely to expand {format} weights at every step. Compare --backend torch, "
                f"and a bundle exported with --quantize {_RECODED_AS[format.kind]}."
            )
    return None
