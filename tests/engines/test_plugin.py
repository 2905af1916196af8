"""The plugins around the attention kernels, with NVIDIA's own registry, descriptors and decorators."""

import json
import os
import subprocess
import sys
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

from dflash_trt import DFlashError, build_engines
from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.decode.plan import Plan
from dflash_trt.engines import plugin
from tests.support.attention_cases import TOLERANCES, assert_equals_torch, make_case
from tests.support.driving import Driver, same_answer
from tests.support.pairs import PAIRS, ROOT, SPARSE, models_of, recorded
from tests.support.stand_ins import cuda, plugins, tensorrt

lean = pytest.importorskip("tensorrt_lean")
pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter takes host memory")
SMALL = {"max_model_len": 64, "max_num_seqs": 1}


@pytest.fixture
def registered(monkeypatch):
    tensorrt.host_memory_for_plugins(monkeypatch)
    plugin.register(tensorrt.MODULE)


def through_plugins(one_address, check=lambda *_: None):
    """Stands where `launches` does. Each kernel's outputs have the shapes and types that its plugin declares."""

    def kv_inject(spec, caches, keys, values, first_row, queries, layout):
        def run(name, inputs):
            made = plugins.create_plugin(name, **vars(spec), multiprocessors=6, itemsize=values.itemsize)
            unread_table = [torch.zeros(1, dtype=torch.int32)] * (name != "KvJoin")
            inputs = [tensor.contiguous() for tensor in inputs] + unread_table
            outputs = inputs[:2] if name == "KvInject" and one_address else plugins.outputs_for(made, inputs)
            check(made, inputs, outputs)
            plugins.enqueue(made, inputs, outputs)
            return outputs

        caches[:] = run("KvInject", [*caches, keys.heads, values, keys.cos, keys.sin, first_row, keys.norm_weight])
        places = (layout.position, layout.first_query, layout.depth, layout.sees)
        splits = run("KvAttend", [*caches, queries.heads, queries.cos, queries.sin, *places, queries.norm_weight])
        return run("KvJoin", [*splits, queries.heads, torch.ones(1)])[0]

    return SimpleNamespace(kv_inject=kv_inject)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("one_address", [True, False])
def test_the_plugins_give_torchs_result_and_count_copied_caches(registered, monkeypatch, dtype, one_address):
    monkeypatch.setattr(plugin.CacheCopies, "count", 0)
    case = make_case(0, [50, 3], 6, dtype, window=20, ring=True, context=33)  # which makes caches of 64 rows
    assert_equals_torch(case, case.run(through_plugins(one_address)))
    assert plugin.CacheCopies.count == (0 if one_address else 2)


@interpreted
@pytest.mark.parametrize("dtype", list(TOLERANCES))
def test_each_plugin_takes_only_its_own_types_and_declares_no_alias(registered, dtype):
    def check(made, inputs, outputs):
        assert isinstance(made, lean.IPluginV3) and not hasattr(made, "get_aliased_input")
        linear = plugins.TensorFormat.LINEAR
        offered = [
            SimpleNamespace(desc=SimpleNamespace(type=plugins.describe(x).type, format=linear))
            for x in inputs + outputs
        ]
        made.configure_plugin(offered[: len(inputs)], offered[len(inputs) :])
        for index, tensor in enumerate(offered):
            assert made.supports_format_combination(index, offered[: index + 1], len(inputs)), index
            right, tensor.desc.type = tensor.desc.type, lean.DataType.BOOL
            assert not made.supports_format_combination(index, offered, len(inputs))
            tensor.desc.type, tensor.desc.format = right, plugins.TensorFormat.CHW4
            assert not made.supports_format_combination(index, offered, len(inputs))
            tensor.desc.format = linear
        checked.append(made.plugin_name)

    checked = []
    make_case(0, [57], 2, dtype).run(through_plugins(True, check))
    assert checked == ["KvInject", "KvAttend", "KvJoin"]


def test_the_kernels_that_are_stored_in_an_engine(pytestconfig):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(pytestconfig.cache.mkdir("triton"))
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.embed_kernels"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    found = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert [kernel["name"] for kernel in found] == [
        "write_kernel",
        "attend_kernel",
        "join_kernel",
        "list_kernel",
        "routed_kernel",
        "attend_kernel",
        "step_kernel",
    ], done.stderr
    write, attend, join, lists, routed, paged, step = found
    # Over an int8 cache, a KV head's 64 query rows take two tiles, which leaves room for half as many splits.
    assert (paged["grid"], paged["sizes"]) == ([2, 8, 16], [16, 8, 16384, 4096, 40])
    assert (step["grid"], step["shapes"]) == ([4, 48, 2], [[2, 48, 128, 128], [2, 16, 6144], [2, 33, 18480]])
    assert (lists["grid"], lists["sizes"], lists["shapes"]) == ([128, 1, 1], [128], [[128, 128], [128]])
    assert (routed["grid"], routed["sizes"], routed["shapes"]) == ([24, 128, 1], [128], [[16, 8, 1536]])
    assert (write["grid"], write["sizes"], write["shapes"]) == (
        [16, 2, 1],
        [16, 4224, 1024, 2],
        [[2, 8, 4224, 128]] * 2,
    )
    assert (attend["grid"], attend["sizes"]) == ([1, 16, 16], [16, 16, 4224, 4096, 2])
    assert (join["grid"], join["sizes"], join["shapes"]) == ([256, 1, 1], [1024, 17], [[2, 16, 32, 128]])
    assert [kernel["parameters"] for kernel in found] == [15, 18, 7, 4, 8, 18, 16]
    assert [kernel["types"] for kernel in found[:5]] == [["BF16"] * 2, ["FLOAT"] * 2, ["BF16"], ["INT32"] * 2, ["BF16"]]


@pytest.fixture
def unverified(monkeypatch, tmp_path):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))  # so that no test takes another's timings
    monkeypatch.setattr("dflash_trt.verify.checks.check_engines", lambda *_: None)  # minutes, in the interpreter


@interpreted
@pytest.mark.parametrize(("name", "is_stored"), [("qwen3_5_moe", True), ("gpt_oss", False)])
@pytest.mark.exhaustive(but=["qwen3_5_moe-True"])
def test_the_plugins_for_experts_beside_recurrent_layers_and_sinks(
    own_bundle, monkeypatch, unverified, name, is_stored
):
    tensorrt.install(monkeypatch, "10.14.1" if is_stored else "10.8.0")
    folder, row = own_bundle(name), recorded(name)[0]
    build_engines(folder, kv_inject="plugin", **SMALL)
    count = 1 + sum(row["rounds"][:2])
    plugins.calls.clear()
    result = Driver(models_of(folder, "tensorrt")).answer(row["prompt_ids"], limit=count)
    assert (result.token_ids, result.rounds) == (row["token_ids"][:count], row["rounds"][:2])
    assert (
        plugins.calls["DeltaStep", is_stored] == 3 * 2 * (name == "qwen3_5_moe")
        and plugins.calls["PagedKvAttend", is_stored]
    )
    assert (plugins.calls["ExpertLists", is_stored], plugins.calls["RoutedProduct", is_stored]) == (3 * 4, 3 * 8)


@interpreted
@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.exhaustive(but=["True"])
def test_the_plugin_for_sparse_attention(own_bundle, monkeypatch, unverified, is_stored):
    tensorrt.install(monkeypatch, "10.14.1" if is_stored else "10.8.0")
    folder, row = own_bundle(SPARSE), recorded(SPARSE)[0]
    build_engines(folder, kv_inject="plugin", **SMALL)
    plugins.calls.clear()
    result = Driver(models_of(folder, "tensorrt")).answer(
        row["prompt_ids"], limit=(count := 1 + sum(row["rounds"][:2]))
    )
    assert (result.token_ids, result.rounds) == (row["token_ids"][:count], row["rounds"][:2])
    assert plugins.calls["PagedKvAttendSparse", is_stored] == 3


@interpreted
@pytest.mark.parametrize(
    ("name", "version"), list(zip(PAIRS, ["10.14.1", "10.3.0", "11.1.0", "10.15.1"], strict=False))
)
@pytest.mark.exhaustive(but=["qwen3-10.14.1"])
def test_recorded_rounds_with_the_plugin_in_the_loop(own_bundle, monkeypatch, unverified, name, version):
    tensorrt.install(monkeypatch, version)
    folder, row = own_bundle(name), recorded(name)[0]
    build_engines(folder, kv_inject="plugin", **SMALL)
    count = 1 + sum(row["rounds"][:4])
    plugins.calls.clear()
    models = models_of(folder, "tensorrt")
    result = Driver(models).answer(row["prompt_ids"], limit=count)
    assert (result.token_ids, result.rounds) == (row["token_ids"][:count], row["rounds"][:4])
    # The target's layers in prefill, and both models' in each round. Only the oldest release cannot store a plugin.
    assert sum(plugins.calls[name, version != "10.3.0"] for name in ("KvAttend", "PagedKvAttend")) == 4 + 6 * 4
    assert Driver(models, Plan(6, branching=True)).answer(row["prompt_ids"], limit=4).token_ids == row["token_ids"][:4]
    assert models.backend.runner.span_for(10) == models.backend.runner.span_for(150)


@interpreted
def test_a_hybrid_with_an_int8_pool_in_the_plugin_gives_torchs_answer(own_bundle, monkeypatch, unverified):
    """Its prompt is longer than any round, so the plugin carries the memory."""
    tensorrt.install(monkeypatch)
    folder, prompt = own_bundle("qwen3_5"), (recorded("qwen3_5")[0]["prompt_ids"] * 3)[:40]
    build_engines(
        folder, kv_inject="plugin", max_model_len=64, max_num_seqs=2, max_total_tokens=64, kv_cache_dtype="int8"
    )
    with pytest.raises(DFlashError, match="built for --kv-cache-dtype int8"):
        models_of(folder, "tensorrt")
    ours, torchs = (
        Driver(models_of(folder, backend, kv_cache_dtype="int8"), Plan(20, branching=True)).answer(
            prompt, limit=5, logprobs=0
        )
        for backend in ("tensorrt", "torch")
    )
    assert same_answer(ours, torchs)
    assert [entry.logprob for entry in ours.logprobs] == pytest.approx(
        [entry.logprob for entry in torchs.logprobs], abs=0.01
    )


@interpreted
@pytest.mark.parametrize(
    ("times", "is_broken", "chosen"), [([1, 2], False, "plugin"), ([2, 1], False, "native"), ([1, 2], True, "native")]
)
@pytest.mark.exhaustive(but=["times0-False-plugin", "times2-True-native"])
def test_a_build_takes_the_faster_right_attention(
    own_bundle, monkeypatch, unverified, caplog, times, is_broken, chosen
):
    tensorrt.install(monkeypatch)
    clock = iter([9, 9, *(time for time in times for _ in range(2))])  # a round and a chunk, first on torch
    cuda.replace_everywhere(monkeypatch, "graph_seconds", lambda run: next(clock))
    if is_broken:
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
        clock = cycle([1])
    folder = own_bundle()
    build_engines(folder, **SMALL)
    assert engine_sets(Bundle.open(folder))[0].record.kv_inject == chosen and not list(folder.glob(".*"))
    for form in ("stored in the engine", "run from Python"):
        assert (f"Going on without tensorrt with our plugin, {form}. Its results are off" in caplog.text) == is_broken


@interpreted
def test_a_stored_plugin_whose_cache_gets_two_addresses_gives_way_to_the_one_that_copies(
    own_bundle, monkeypatch, unverified, caplog
):
    def without_earlier_rows(kernel, attributes, inputs, run=plugins._run_stored):
        """The kernel writes its rows into a new tensor, which TensorRT then takes for the whole cache."""
        is_cache = [kernel.name.endswith("KvInject") and name.endswith("_cache") for name in kernel.inputs]
        return run(kernel, attributes, [own * (not lost) for own, lost in zip(inputs, is_cache, strict=True)])

    tensorrt.install(monkeypatch)
    monkeypatch.setattr(plugins, "_run_stored", without_earlier_rows)
    folder = own_bundle()
    build_engines(folder, **SMALL)
    record = engine_sets(Bundle.open(folder))[0].record
    assert (record.kv_inject, record.embedded) == ("plugin", False) and "engine. Its results are off" in caplog.text


def test_without_triton_a_build_is_native_or_says_what_it_needs(own_bundle, monkeypatch, unverified):
    tensorrt.install(monkeypatch)
    monkeypatch.setattr("dflash_trt.startup.machine.find_spec", lambda name: None)
    folder = own_bundle()
    with pytest.raises(DFlashError, match="needs Triton"):
        build_engines(folder, kv_inject="plugin", **SMALL)
    build_engines(folder, **SMALL)
    assert engine_sets(Bundle.open(folder))[0].record.kv_inject == "native"
