"""The Triton kernel, and the plugin around it, with NVIDIA's own registry and descriptor types."""

import os
import subprocess
import sys
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from dflash_trt import build_engines
from dflash_trt.bundle.graphs import ONNX_TYPES
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.engines.plugin import register
from dflash_trt.export.kv_inject import kv_inject_function
from dflash_trt.runtime.loading import Models
from tests import device_checks
from tests.driving import Driver
from tests.pairs import PAIRS, ROOT, recorded
from tests.stand_ins import tensorrt

lean = pytest.importorskip("tensorrt_lean")
pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
interpreted = pytest.mark.skipif(
    DEVICE == "cuda", reason="hands the kernel host memory, which only the interpreter takes"
)
every_dtype = pytest.mark.parametrize("dtype", list(device_checks.KERNEL_TOLERANCES))


def function_body(inputs):
    """What the ONNX function gives, by ONNX's reference implementation."""
    settings = type("Settings", (), {"qk_norm": inputs[7] is not None, "norm_epsilon": 1e-6})
    function = ir.to_proto(kv_inject_function(settings, ONNX_TYPES[inputs[0].dtype]))
    feeds = {name: tensorrt.to_numpy(tensor.contiguous()) for name, tensor in zip(function.input, inputs, strict=False)}
    return [tensorrt.to_torch(cache) for cache in ReferenceEvaluator(function).run(None, feeds, attributes={})]


@every_dtype
@pytest.mark.parametrize("head_size", [16, 80, 128])
@pytest.mark.parametrize("norm", [False, True])
def test_the_kernel_equals_the_onnx_function(dtype, head_size, norm):
    inputs = device_checks.kv_inject_inputs(dtype, head_size, norm)
    device_checks.check_written_caches(device_checks.run_kernel(inputs, DEVICE), function_body(inputs), inputs)


def test_the_kernel_writes_nothing_past_a_slots_end_and_checks_its_arguments():
    inputs = device_checks.kv_inject_inputs(torch.float32, 16, True, positions=(15, 9))
    for cache, before in zip(device_checks.run_kernel(inputs, DEVICE), inputs, strict=False):
        assert torch.equal(cache[:, :, :9].cpu(), before[:, :, :9])
    with pytest.raises(ValueError, match="position must be"):
        device_checks.run_kernel([*inputs[:6], inputs[6].int(), inputs[7]], DEVICE)


def test_the_kernel_compiles_for_every_gpu(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_kernel", *["80", "87", "89", "90", "100", "110", "120"]]
    done = subprocess.run(
        command, cwd=ROOT, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.stdout.count("compiled") == 21, done.stderr


@pytest.fixture
def plugin(monkeypatch):
    tensorrt.host_memory_for_plugins(monkeypatch)
    register(tensorrt.MODULE)
    return tensorrt.create_plugin(1e-6)


def test_the_plugin_survives_serialisation(plugin):
    assert (
        isinstance(plugin, lean.IPluginV3)
        and plugin.get_capability_interface(lean.PluginCapabilityType.RUNTIME) is plugin
    )
    assert tensorrt.create_plugin(0.125).clone().epsilon == 0.125
    assert [field.name for field in register(tensorrt.MODULE).field_names] == ["epsilon"]
    assert (plugin.num_outputs, [plugin.get_aliased_input(output) for output in (0, 1)]) == (2, [0, 1])


@every_dtype
@pytest.mark.parametrize("norm", [False, True])
def test_the_plugins_type_and_shape_rules(plugin, dtype, norm):
    inputs = [tensor for tensor in device_checks.kv_inject_inputs(dtype, 16, norm) if tensor is not None]
    linear, types = tensorrt.TensorFormat.LINEAR, [tensorrt.describe(x).type for x in (*inputs, *inputs[:2])]
    offered = [SimpleNamespace(desc=SimpleNamespace(type=kind, format=linear)) for kind in types]
    plugin.configure_plugin(offered[:-2], offered[-2:])
    assert plugin.get_output_data_types([d.desc.type for d in offered[:-2]]) == [d.desc.type for d in offered[-2:]]
    for index, description in enumerate(offered):
        assert plugin.supports_format_combination(index, offered, len(inputs))
        right, description.desc.type = description.desc.type, lean.DataType.INT32
        assert not plugin.supports_format_combination(index, offered, len(inputs))
        description.desc.type, description.desc.format = right, tensorrt.TensorFormat.CHW4
        assert not plugin.supports_format_combination(index, offered, len(inputs))
        description.desc.format = linear
    assert list(map(len, plugin.get_output_shapes([lean.DimsExprs(rank) for rank in (4, 4, 3)], [], None))) == [4, 4]


@interpreted
@every_dtype
@pytest.mark.parametrize("aliased", [True, False])
def test_enqueue_gives_the_functions_result(plugin, dtype, aliased):
    inputs = device_checks.kv_inject_inputs(dtype, 32, norm=aliased)
    bound = [tensor.contiguous().clone() for tensor in inputs if tensor is not None]
    outputs = bound[:2] if aliased else [torch.zeros_like(cache) for cache in bound[:2]]
    tensorrt.enqueue(plugin, bound, outputs)
    device_checks.check_written_caches(outputs, function_body(inputs), inputs)


@interpreted
@pytest.mark.parametrize(("name", "version"), list(zip(PAIRS, ["10.14.1", "10.3.0", "11.1.0", "10.15.1"], strict=True)))
def test_recorded_rounds_with_the_plugin_in_the_loop(own_bundle, monkeypatch, name, version):
    tensorrt.install(monkeypatch, version)
    monkeypatch.setattr("dflash_trt.verify.checks.check_engines", lambda *_: None)  # minutes, in the interpreter
    folder, row, calls = own_bundle(name), recorded(name)[0], tensorrt.KvInject.calls
    build_engines(folder, max_model_len=64, max_num_seqs=1)
    count = 1 + sum(row["rounds"][:7])
    result = Driver(Models.open(Bundle.open(folder), "tensorrt")).answer(row["prompt_ids"], limit=count)
    assert (result.token_ids, result.rounds) == (row["token_ids"][:count], row["rounds"][:7])
    assert tensorrt.KvInject.calls - calls == 6 * 8  # every layer of both models, in prefill and each round
