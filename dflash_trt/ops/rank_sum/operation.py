"""The record of the sum over ranks. NCCL or gloo does the work, so it has no kernel and no trial."""

from dflash_trt.ops.operation import Operation

RANK_SUM = Operation("rank_sum", examples=(), has_nodes=True)
