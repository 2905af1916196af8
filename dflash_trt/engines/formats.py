"""Which quantised formats TensorRT can run on which GPU."""

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.layers.experts import StackedLinear
from dflash_trt.models.layers.linear import matrices
from dflash_trt.quant.kinds import INT4, KINDS, kind_with
from dflash_trt.quant.packed import MatrixFormat


def native_formats(manifest: Manifest, with_plugin: bool) -> list[MatrixFormat]:
    """List the formats that TensorRT's own operators would have to read. The plugin reads experts in any format."""
    formats = {
        matrix.format(manifest.quantization)
        for graph in manifest.graphs
        for matrix in matrices(manifest.module(graph)).values()
        if not (with_plugin and isinstance(matrix, StackedLinear))
    }
    return sorted((format for format in formats if format), key=str)


def obstacle(formats: list[MatrixFormat], sm: int) -> str | None:
    for format in formats:
        if sm < (first := KINDS[format.kind].first_sm):
            return (
                f"TensorRT runs {format.kind} weights from sm {first} on, and this is for sm {sm}. Export with "
                f"--quantize {_recoded_as(format)}, which recodes them, or run with --backend torch."
            )
    return None


def slowness(formats: list[MatrixFormat]) -> str | None:
    """Give a warning if the builder sets aside room for a 16-bit copy of a matrix in one of these formats."""
    for format in formats:
        if format.group and format.kind != INT4.name:
            return (
                f"TensorRT is likely to expand {format} weights at every step. Compare --backend torch, "
                f"and a bundle exported with --quantize {_recoded_as(format)}."
            )
    return None


def _recoded_as(format: MatrixFormat) -> str:
    """Name the integer format of the same size, which every GPU runs."""
    return kind_with(KINDS[format.kind].bits).name
