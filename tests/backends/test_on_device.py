"""What only a real GPU can show."""

import pytest
import torch

from dflash_trt import build_engines
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.engines.library import FULL, installed_flavours
from dflash_trt.runtime.loading import Models
from dflash_trt.verify.checks import findings
from tests.support.device_checks import can_build_for_this_gpu

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"]),
]


def assert_verifies(folder, backend):
    bundle = Bundle.open(folder)
    found = findings(bundle, Models.open(bundle, backend, max_num_seqs=2))
    assert found[-1].check == "CUDA graphs on and off" and found[-1].verdict != "fault", found


def test_torch_verifies(exported, dtype):
    assert_verifies(exported(dtype=dtype), "torch")


@pytest.mark.parametrize("kv_inject", ["native", "plugin"])
def test_tensorrt_verifies(own_bundle, dtype, kv_inject):
    if not can_build_for_this_gpu() or (kv_inject == "plugin" and FULL not in installed_flavours()):
        pytest.skip(f"no TensorRT for this GPU and {kv_inject} KV injection is installed")
    folder = own_bundle(dtype=dtype)
    build_engines(folder, max_num_seqs=2, kv_inject=kv_inject)
    assert_verifies(folder, "tensorrt")
