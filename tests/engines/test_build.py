"""Real engines from TensorRT-RTX's builder, and what the runtime makes of engines that do not fit."""

import inspect
import json
import re
import sys

import onnx
import onnx_ir as ir
import onnxruntime
import psutil
import pytest
import torch

from dflash_trt import DFlashError, Options, build_engines, export_bundle, load
from dflash_trt.base.progress import progress_bar
from dflash_trt.bench.sizes import manifest_of, qwen3
from dflash_trt.bench.synthetic import RandomWeights
from dflash_trt.bundle.engine_sets import EngineRecord, engine_sets
from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.decode.plan import Plan
from dflash_trt.engines import build, toolchain
from dflash_trt.engines.build import build_graphs
from dflash_trt.engines.prepare import prepared_graph, profiles
from dflash_trt.export.writer import write_graphs
from dflash_trt.runtime.sizing.plan import Footprint
from tests.support.device_checks import check_recorded_rounds
from tests.support.driving import Driver
from tests.support.pairs import DSPINE, MTP, REFERENCE, WITH_PICTURES, edit_json, models_of, recorded, rehash, snapshot
from tests.support.stand_ins import cuda, tensorrt

rtx = pytest.importorskip("tensorrt_rtx")
SMALL = {"max_model_len": 128, "max_num_seqs": 2}
# Those of onnx-tensorrt's operator list for 10.3 that the graphs may use.
OLDER_PARSER = """Add And Cast Clip Concat Constant Cos DequantizeLinear Div Expand Gather GatherElements Greater
GreaterOrEqual Identity Less MatMul Max Min Mod Mul Neg Or Pad Range ReduceMean ReduceSum Reshape Shape Sigmoid Sin
Slice Softmax Split Sqrt Squeeze Sub Transpose Unsqueeze Where"""


@pytest.fixture
def only_rtx(monkeypatch):
    cuda.replace_everywhere(monkeypatch, "installed_flavours", lambda: ["tensorrt_rtx"])
    cuda.replace_everywhere(monkeypatch, "find_gpu", lambda: None)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {}),
        ("window", {"dtype": "float16"}),
        ("dflash2", {"dtype": "bfloat16"}),
        ("llama", {"dtype": "float16", "quantize": "int8", "draft_vocab": 256}),
        ("llama", {"dtype": "float16", "quantize": "int4"}),
        ("llama", {"dtype": "bfloat16", "quantize": "fp8"}),
    ],
)
@pytest.mark.exhaustive(but=["qwen3-options0", "llama-options4"])
def test_real_engines_build(own_bundle, only_rtx, caplog, name, options):
    bundle = Bundle.open(own_bundle(name, **options))
    folder = build_engines(bundle.folder, sm=120, **SMALL)
    assert ("export again with --dtype bfloat16" in caplog.text) == (bundle.manifest.dtype == "float32")
    (engines,) = engine_sets(bundle)
    assert engines.folder == folder and not list(bundle.folder.rglob(".*"))
    assert not engines.faults(bundle, {"tensorrt_rtx": rtx.__version__}, 120, LimitArgs(128, 2))
    for graph in bundle.manifest.graphs:
        assert (folder / f"{graph}.engine").stat().st_size > (bundle.folder / f"{graph}.weights").stat().st_size / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no GPU here.*--sm"),
        ({"sm": 90}, "does not build for sm 90"),
        ({"sm": 89, "kv_inject": "plugin"}, "takes no plugins"),
        ({"sm": 89, "max_model_len": 513}, "from 2 to 512"),
    ],
)
def test_what_cannot_be_built(own_bundle, only_rtx, options, message):
    folder = own_bundle()
    with pytest.raises(DFlashError, match=message):
        build_engines(folder, **options)
    assert not (folder / "engines").exists()


def test_rtx_builds_for_an_absent_gpu_even_beside_full_tensorrt(own_bundle, only_rtx, monkeypatch):
    cuda.replace_everywhere(monkeypatch, "installed_flavours", lambda: ["tensorrt", "tensorrt_rtx"])
    with pytest.raises(DFlashError, match="TensorRT-RTX does not build for sm 90"):
        build_engines(own_bundle(), sm=90)


def record_for(limits, kv_inject="native"):
    fields = {
        "flavour": "tensorrt_rtx",
        "version": "",
        "sm": 89,
        "target_backend": "tensorrt",
        "graph_hashes": {},
        "files": {},
    }
    return EngineRecord(**fields, kv_inject=kv_inject, limits=limits)


def build_head(bundle, change=lambda model: None, plugins=0):
    record = record_for(Limits(128, 1))
    model, shapes = prepared_graph(bundle, "head", record, lowered=False), profiles(bundle.manifest, "head", record)
    change(model)
    ir.save(model, bundle.folder / "changed.onnx")
    return toolchain.Toolchain("tensorrt_rtx").build(
        bundle.folder / "changed.onnx", shapes, plugins, 89, bundle.folder / "cache", progress_bar("", 1), False
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", WITH_PICTURES)
@pytest.mark.exhaustive(but=[f"{name}-float32" for name in WITH_PICTURES])
def test_a_real_tower_builds(own_bundle, only_rtx, name, dtype):
    bundle = Bundle.open(own_bundle(name, dtype=dtype))
    engines = build_graphs(bundle, record_for(Limits(128, 1)), ["tower"], bundle.folder)
    assert engines.path("tower.engine").stat().st_size > bundle.path("tower.weights").stat().st_size / 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", [DSPINE, MTP])
@pytest.mark.exhaustive(but=[f"{name}-float32" for name in (DSPINE, MTP)])
def test_a_real_drafter_builds(own_bundle, only_rtx, name, dtype):
    bundle = Bundle.open(own_bundle(name, dtype=dtype))
    engines = build_graphs(bundle, record_for(Limits(128, 1)), ["drafter"], bundle.folder)
    assert engines.path("drafter.engine").stat().st_size > bundle.path("drafter.weights").stat().st_size / 2


def test_an_unused_input_a_missing_plugin_and_an_unknown_operator_are_errors(own_bundle):
    bundle = Bundle.open(own_bundle())
    for _ in range(2):  # Polygraphy's own logger would warn only once
        with pytest.raises(DFlashError, match=r"ignore an input.*spare"):
            build_head(bundle, lambda model: model.graph.inputs.append(ir.val("spare", ir.DataType.FLOAT, [2])))
    with pytest.raises(DFlashError, match="0 plugin layers for 4"):
        build_head(bundle, plugins=4)
    with pytest.raises(DFlashError, match="cannot build this graph"):
        build_head(bundle, lambda model: setattr(model.graph[0], "op_type", "Unknown"))


@pytest.mark.parametrize(("name", "graph"), [("qwen3", "target"), ("window", "drafter"), ("dflash2", "drafter")])
def test_lowered_graphs_hold_older_operators_and_give_the_same(own_bundle, name, graph):
    bundle = Bundle.open(own_bundle(name))
    model = prepared_graph(bundle, graph, record_for(Limits(64, 2)), lowered=True)
    assert {node.op_type for node in model.graph} <= {*OLDER_PARSER.split(), "TensorScatter"}
    ir.save(model, bundle.folder / "lowered.onnx")
    torch.manual_seed(0)
    sizes = {"B": 2, "S": 5, "W": 64}
    feeds = {v.name: torch.randn([sizes.get(str(size), size) for size in v.shape]) for v in model.graph.inputs}
    given = {"position": torch.tensor([30, 3]), "count": torch.tensor([5, 2]), "span": torch.arange(64)}
    given |= {"depth": torch.arange(5).repeat(2, 1), "ancestors": torch.ones(2, 5, 5, dtype=torch.bool).tril()}
    feeds = {name: given.get(name, tensor).numpy() for name, tensor in feeds.items()}
    results = [
        onnxruntime.InferenceSession(bundle.folder / f"{file}.onnx").run(None, feeds) for file in (graph, "lowered")
    ]
    torch.testing.assert_close(results[1], results[0], atol=2e-4, rtol=1e-4)


@pytest.mark.exhaustive
def test_lowered_graphs_build(own_bundle, only_rtx, monkeypatch):
    prepare, kinds = build.prepared_graph, set()

    def lowered(*arguments, lowered):
        model = prepare(*arguments, lowered=True)
        kinds.update(node.op_type for node in model.graph)
        return model

    monkeypatch.setattr(build, "prepared_graph", lowered)
    assert (build_engines(own_bundle("dflash2", dtype="bfloat16"), sm=86, **SMALL) / "target.engine").exists()
    assert "Softmax" in kinds


@pytest.mark.parametrize(
    "stand_in",
    [
        tensorrt.Runtime,
        tensorrt.ICudaEngine,
        tensorrt.IExecutionContext,
        tensorrt.IRuntimeConfig,
        tensorrt.IRuntimeCache,
        tensorrt.Logger,
    ],
)
def test_the_stand_in_has_the_real_signatures(stand_in):
    real = getattr(rtx, stand_in.__name__)
    for name, member in vars(stand_in).items():
        if isinstance(member, property) or (inspect.ismemberdescriptor(member) and name[0] != "_"):
            assert isinstance(getattr(real, name), property)
        elif callable(member) and (
            name[0] != "_" or (name == "__init__" and stand_in in (tensorrt.Runtime, tensorrt.Logger))
        ):
            overloads = [
                re.findall(r"[( ](\w+): ", line)
                for line in getattr(real, name).__doc__.splitlines()
                if f"{name}(self" in line
            ]
            assert list(inspect.signature(member).parameters) in overloads, name
    assert {
        strategy.name for strategy in tensorrt.ExecutionContextAllocationStrategy
    } <= rtx.ExecutionContextAllocationStrategy.__members__.keys()


@pytest.fixture
def built(own_bundle, monkeypatch):
    """Stand-in engines, on a stand-in GPU of sm 89."""
    tensorrt.install(monkeypatch)
    folder = own_bundle()
    return folder, build_engines(folder, kv_inject="native", **SMALL)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "10.15.1"}, "built with tensorrt 10.15.1, and this is tensorrt 11.1.0"),
        ({"flavour": "tensorrt_rtx"}, "built with tensorrt_rtx"),
        ({"sm": 120}, "built for sm 120, and this GPU is sm 89"),
        ({"graph_hashes": {"target": "0"}}, "other graphs"),
        ({"limits": {"max_model_len": 64}}, "2 sequences of 64 tokens"),
        ({"files": {"head.engine": {"size": 1, "sha256": ""}}}, "head.engine is missing or cut off"),
    ],
)
def test_engines_that_do_not_fit_are_refused_with_the_command(built, changes, message, caplog):
    folder, engines = built
    edit_json(engines / "record.json", **changes)
    with pytest.raises(DFlashError, match=f"{message}.*Run `dflash-trt build {folder} --max-model-len 100`"):
        load(folder, backend="tensorrt", max_model_len=100)
    with load(folder, speculation="off", max_model_len=100) as engine:
        assert engine.backend.startswith("torch") and message in caplog.text


@pytest.mark.parametrize("version", [2, 0, "1", ...])
def test_a_record_of_another_format_is_refused(built, version):
    edit_json(built[1] / "record.json", format_version=version)
    with pytest.raises(DFlashError, match=r"format version.*reads 1.*dflash-trt build"):
        load(built[0], backend="tensorrt")


def test_auto_takes_the_engines_and_their_limits(built):
    with load(built[0], speculation="off") as engine:
        assert (engine.backend, engine.max_model_len) == ("tensorrt on CPU", 128)


def test_rtx_contexts_share_kernels_and_compile_them_before_a_capture(built, monkeypatch):
    folder, engines = built
    edit_json(engines / "record.json", flavour="tensorrt_rtx")
    strategies = rtx.DynamicShapesKernelSpecializationStrategy
    monkeypatch.setitem(vars(tensorrt.MODULE), strategies.__name__, strategies)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", tensorrt.MODULE)
    cuda.replace_everywhere(monkeypatch, "installed_flavours", lambda: ["tensorrt_rtx"])
    models, row = models_of(folder, "tensorrt"), recorded("qwen3")[0]
    cuda.enable_graphs(monkeypatch, models.backend)
    assert Driver(models).answer(row["prompt_ids"], limit=16).token_ids == row["token_ids"][:16]
    configs = models.backend._runtime_configs
    chosen = {getattr(config, "dynamic_shapes_kernel_specialization_strategy", None) for config in configs}
    assert len({config._cache for config in configs}) == 4 < len(configs) and chosen == {None, strategies.EAGER}
    for expected in (b"kernels", b"kernels" * 2):  # the next process starts from what this one compiled
        load(folder, backend="tensorrt", speculation="off").close()
        assert (engines / "target.kernels").read_bytes() == expected
    (engines / "target.kernels").write_bytes(bytes(14))
    load(folder, backend="tensorrt", speculation="off").close()
    assert (engines / "target.kernels").read_bytes() == b"kernels"  # what is damaged never reaches TensorRT


def test_a_damaged_timing_cache_is_not_used(own_bundle, monkeypatch, tmp_path):
    def build_and_save(toolchain, path, profiles, plugins, sm, timing_cache, bar, **others):
        found.append(timing_cache.exists() and timing_cache.read_bytes())
        timing_cache.write_bytes(b"timings")
        return tensorrt._build(toolchain, path, profiles, plugins, sm, timing_cache, bar, **others)

    folder, found = own_bundle(), []
    tensorrt.install(monkeypatch)
    monkeypatch.setattr(toolchain.Toolchain, "build", build_and_save)
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path))
    (tmp_path / "timing-tensorrt-11.1.0-sm89.cache").write_bytes(b"tim")
    build_engines(folder, kv_inject="native", **SMALL)
    assert found[:2] == [False, b"timings"]


def test_verify_does_not_pass_over_engines_that_do_not_fit(built, run):
    assert "tensorrt on CPU" in run("verify", built[0]).stdout
    edit_json(built[1] / "record.json", sm=120)
    assert "built for sm 120" in run("verify", built[0], status=1).stderr


def test_verify_says_when_it_has_not_run_the_engines(built, run):
    assert "engines were not run" not in run("verify", built[0]).stdout
    assert "engines were not run" in run("verify", built[0], "--backend", "onnxruntime").stdout


def test_serving_takes_all_the_slots_that_were_built(built):
    build_engines(built[0], kv_inject="native", max_model_len=64, max_num_seqs=9)
    bundle = Bundle.open(built[0])
    assert [models_of(bundle, default_num_seqs=slots).limits.max_num_seqs for slots in (None, 1)] == [9, 1]


def test_exporting_again_keeps_the_engines(built):
    pair = REFERENCE / "qwen3"
    export_bundle(pair / "target", pair / "drafter", built[0], dtype="float32")
    with load(built[0], speculation="off") as engine:
        assert engine.backend == "tensorrt on CPU"


def test_an_engine_of_another_graph_is_refused_by_its_tensors(built):
    folder, engines = built
    (engines / "drafter.engine").write_bytes((engines / "target.engine").read_bytes())
    files = json.loads((engines / "record.json").read_text())["files"]
    edit_json(engines / "record.json", files={"drafter.engine": files["target.engine"]})
    with pytest.raises(DFlashError, match="does not match the bundle"):
        load(folder, backend="tensorrt")


def test_an_interrupted_or_faulty_build_leaves_the_earlier_engines(built, monkeypatch):
    folder = built[0]
    model = onnx.load(folder / "drafter.onnx", load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "Sin").op_type = "Cos"
    onnx.save(model, folder / "drafter.onnx")
    rehash(folder)
    before = snapshot(folder)
    with pytest.raises(DFlashError, match=r"were not kept \(drafter"):
        build_engines(folder, kv_inject="native", **SMALL)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(toolchain.Toolchain, "build", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build_engines(folder, kv_inject="native", **SMALL)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        ("10.14.1", {"kv_inject": "native"}, "--kv-inject plugin"),
        ("8.6.1", {}, "10.3 or later"),
        ("11.1.0", {"sm": 87}, "only for the GPU at hand"),
    ],
)
def test_what_full_tensorrt_cannot_build(own_bundle, monkeypatch, version, options, message):
    tensorrt.install(monkeypatch, version)
    with pytest.raises(DFlashError, match=message):
        build_engines(own_bundle(), **options)


@pytest.mark.exhaustive
def test_with_8_slots_an_engine_holds_its_weights_once(tmp_path, only_rtx, monkeypatch):
    """Two layers of width 1,024, since the builder rearranges only matrices of some size."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "num_key_value_heads": 2}
    manifest = manifest_of(
        qwen3("4B", vocab_size=272, num_hidden_layers=2, target_layer_ids=[0, 1], **sizes), "float16"
    )
    write_graphs(tmp_path, {g: RandomWeights(manifest, g, torch.device("cpu")) for g in manifest.graphs}, manifest)
    messages, collect = [], toolchain._collecting_logger

    def verbose_logger(trt, warnings):
        class Logger(type(collect(trt, warnings))):
            def log(self, severity, message):
                messages.append(message)

        return Logger()

    monkeypatch.setattr(toolchain, "_collecting_logger", verbose_logger)
    for graph in ("target", "drafter"):
        messages.clear()
        build.build_graphs(Bundle(tmp_path, manifest), record_for(Limits(4096, 8).on_gpu()), [graph], tmp_path)
        (held,) = re.findall(r"Total Weights Memory: (\d+)", " ".join(messages))
        assert int(held) == pytest.approx((tmp_path / f"{graph}.weights").stat().st_size, rel=0.02)


def test_attention_is_left_unfused_only_after_a_failure_and_with_a_warning(own_bundle, monkeypatch, caplog):
    def no_fused_kernel(_toolchain, path, *_, **__):
        attention = [node for node in onnx.load(path).graph.node if node.op_type == "Attention"]
        if any("TRT_decomposable" not in str(node) for node in attention):
            raise DFlashError("No fused kernel.")
        return b"engine"

    monkeypatch.setattr(toolchain.Toolchain, "build", no_fused_kernel)
    build_engines(own_bundle(dtype="float16"), sm=89, **SMALL)
    assert caplog.text.count("unfused attention") == 2


@pytest.mark.exhaustive
def test_engines_for_many_slots_have_a_profile_for_large_batches(own_bundle, monkeypatch):
    tensorrt.install(monkeypatch)
    folder, used, select = own_bundle(), set(), tensorrt.IExecutionContext.execute_async_v3
    build_engines(folder, kv_inject="native", max_model_len=64, max_num_seqs=16)

    def noting(context, stream_handle):
        used.add(context._profile.get("embeddings", [0, [0]])[1][0])
        return select(context, stream_handle)

    monkeypatch.setattr(tensorrt.IExecutionContext, "execute_async_v3", noting)
    driver, row = (
        Driver(models_of(folder, max_num_seqs=16), Plan(16, branching=True)),
        recorded("qwen3")[0],
    )
    requests = [driver.submit([slot, *row["prompt_ids"]], limit=40) for slot in range(16)]
    assert all(driver.finish(request).token_ids for request in requests) and used == {0, 1, 8}


@pytest.mark.exhaustive
def test_real_engines_build_for_two_ranks(own_bundle, only_rtx):
    folder = build_engines(own_bundle("qwen3_5_moe", quantize="int4"), sm=86, tensor_parallel_size=2, **SMALL)
    assert {"target.engine", "target-rank1.engine", "head.engine"} <= {path.name for path in folder.iterdir()}
    assert not [path for path in folder.iterdir() if path.is_dir()]


def test_two_ranks_engines_give_the_recorded_rounds(own_bundle, monkeypatch):
    tensorrt.install(monkeypatch)
    monkeypatch.setattr("dflash_trt.verify.checks.check_engines", lambda *_: None)  # minutes, in ONNX's own evaluator
    folder, row = own_bundle("window"), recorded("window")[0]
    build_engines(folder, kv_inject="native", tensor_parallel_size=2, **SMALL)
    with pytest.raises(DFlashError, match="built for --tensor-parallel-size 2"):
        load(folder, backend="tensorrt")
    with load(folder, tensor_parallel_size=2, speculation="chain") as engine:
        (worker,) = psutil.Process().children()
        result = engine.generate(row["prompt_ids"], Options(max_new_tokens=48))
        assert engine.backend == "tensorrt on CPU with 2 ranks"
    assert (result.token_ids, result.rounds[: len(row["rounds"])]) == (row["token_ids"], row["rounds"])
    assert not worker.is_running()


def short_of_host_memory(monkeypatch, folder):
    room = Footprint.of_bundle(Bundle.open(folder)).build_bytes // 2
    monkeypatch.setattr("dflash_trt.startup.machine.host_memory", lambda: room)


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.exhaustive(but=["int4"])
def test_with_little_host_memory_real_engines_are_built_without_weights(own_bundle, only_rtx, monkeypatch, quantize):
    folder = own_bundle("llama", dtype="float16", quantize=quantize)
    short_of_host_memory(monkeypatch, folder)
    marked, mark = [], rtx.INetworkDefinition.mark_weights_refittable
    monkeypatch.setattr(
        rtx.INetworkDefinition, "mark_weights_refittable", lambda *given: marked.append(given[1]) or mark(*given)
    )
    engine = (build_engines(folder, sm=89, **SMALL) / "target.engine").read_bytes()
    bundle = Bundle.open(folder)
    (engines,) = engine_sets(bundle)
    inputs = prepared_graph(bundle, "target", engines.record, lowered=False).graph.inputs
    names = [value.name for value in inputs if value.name.startswith("stored_at")]
    assert len(names) >= 2 * bundle.manifest.target.layers and all(name.encode() in engine for name in names)
    assert set(names) <= set(marked)


def test_engines_without_weights_get_them_as_they_load(own_bundle, monkeypatch):
    tensorrt.install(monkeypatch)
    short_of_host_memory(monkeypatch, folder := own_bundle())
    engines = build_engines(folder, kv_inject="native", max_model_len=512, max_num_seqs=1)
    assert (engines / "target.engine").stat().st_size < 0.6 * (folder / "target.weights").stat().st_size
    check_recorded_rounds(models_of(folder, "tensorrt"), "qwen3")


def test_a_tensorrt_that_cannot_refit_is_found_out_before_the_whole_build(own_bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))
    tensorrt.install(monkeypatch)
    short_of_host_memory(monkeypatch, folder := own_bundle())
    monkeypatch.setattr(tensorrt.Refitter, "get_all_weights", lambda refitter: [])
    monkeypatch.setattr("dflash_trt.startup.building.build_engine_set", None)
    with pytest.raises(DFlashError, match=r"cannot take target\.weights"):
        build_engines(folder, kv_inject="native", **SMALL)
