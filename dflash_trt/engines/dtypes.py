"""TensorRT's data types as torch's. NumPy has no bfloat16, so `trt.nptype` does not serve."""

from typing import Any

import torch

_BY_NAME = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


def torch_dtype(data_type: Any) -> torch.dtype | None:
    return _BY_NAME.get(data_type.name)


def trt_dtype(trt: Any, dtype: torch.dtype) -> Any:
    return next(getattr(trt.DataType, name) for name, torch_type in _BY_NAME.items() if torch_type == dtype)
