"""The record of the sum over ranks. NCCL or gloo does the work, so it has no kernel to tune."""

from dflash_trt.ops.operation import Operation

ALL_REDUCE = Operation("all_reduce", examples=(), has_nodes=True)
