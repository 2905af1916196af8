"""What export writes, in every dtype and quantisation, and what opening a bundle refuses."""

import json
import shutil

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_trt import DFlashError, Options, export_bundle, load
from dflash_trt.backends.onnxruntime import backend as onnx_runtime
from dflash_trt.bundle import graphs
from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.export import graph, writer
from dflash_trt.quant import rounding
from dflash_trt.runtime.sizing.summary import describe_bundle, describe_memory
from tests.support.driving import Driver, record_drafts, record_prefills, state_of
from tests.support.pairs import (
    REFERENCE,
    ROOT,
    copy_pair,
    edit_json,
    edit_tensors,
    models_of,
    recorded,
    rehash,
    snapshot,
)
from tests.support.strategies import mutated
from tests.support.traces import trace_anew

ROW = recorded("qwen3")[0]
TREE = Plan(24, branching=True)
TARGET, DRAFTER = REFERENCE / "qwen3" / "target", REFERENCE / "qwen3" / "drafter"


def test_graphs_have_a_kv_inject_for_each_layer_and_external_weights(exported):
    for name, layers in (("target", 4), ("drafter", 2)):
        model = onnx.load(exported() / f"{name}.onnx", load_external_data=False)
        assert sum((node.domain, node.op_type) == ("dflash", "KvInject") for node in model.graph.node) == layers
        assert [function.name for function in model.functions] == ["KvInject"]
        assert "Attention" in {node.op_type for node in model.functions[0].node}
        weights = [tensor for tensor in model.graph.initializer if tensor.name.endswith(".weight")]
        assert {tensor.external_data[0].value for tensor in weights} == {f"{name}.weights"}
        assert str(ROOT).encode() not in model.SerializeToString()


def test_a_bundle_needs_nothing_outside_itself(tmp_path, monkeypatch):
    pair = copy_pair("qwen3", tmp_path)
    moved = export_bundle(pair / "target", pair / "drafter", tmp_path / "a", dtype="float32").rename(tmp_path / "b é")
    shutil.rmtree(pair)
    monkeypatch.chdir(moved / "tokenizer")
    with load("..", speculation="chain") as engine:
        assert engine.generate(ROW["prompt"], Options(max_new_tokens=48)).token_ids == ROW["token_ids"]


def test_an_interrupted_export_leaves_the_earlier_bundle(own_bundle, monkeypatch):
    folder = own_bundle()
    before = snapshot(folder.parent)

    def interrupt(path):
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "check_graph", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_bundle(TARGET, DRAFTER, folder, dtype="float16")
    assert snapshot(folder.parent) == before and list(folder.parent.iterdir()) == [folder]


def test_exporting_again_keeps_the_users_files(own_bundle):
    folder = own_bundle()
    (folder / "notes.txt").write_text("mine")
    export_bundle(TARGET, DRAFTER, folder, dtype="float16")
    assert Bundle.open(folder).manifest.dtype == "float16" and (folder / "notes.txt").read_text() == "mine"


def test_export_checks_the_numbers_of_its_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "traced", trace_anew)
    monkeypatch.setitem(graph._TRANSLATIONS, torch.ops.aten.silu.default, lambda x: graph.op.Relu(x))
    with pytest.raises(DFlashError, match="compute the wrong thing"):
        export_bundle(TARGET, DRAFTER, tmp_path / "out", dtype="float32")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("dtype", "backend", "tolerance"),
    [("float16", "onnxruntime", 0.05), ("float16", "torch", 0.05), ("bfloat16", "torch", 0.5)],
)
def test_half_precision_differs_only_at_a_near_tie(exported, dtype, backend, tolerance):
    exact, half = (
        Driver(models_of(exported())),
        Driver(models_of(exported(dtype=dtype), backend)),
    )
    for row in recorded("qwen3"):
        expected, found = (driver.answer(row["prompt_ids"], limit=48, logprobs=2) for driver in (exact, half))
        differing = [
            entry for entry, token in zip(expected.logprobs, found.token_ids, strict=True) if entry.top[0][0] != token
        ]
        assert all(entry.top[0][1] - entry.top[1][1] < tolerance for entry in differing[:1])
        assert differing or found.acceptance_length > 0.8 * expected.acceptance_length


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_float16_bears_features_of_real_size(tmp_path, backend):
    """A constant of 30,000 in one channel of the stream, as real targets have, and a projection that sums it."""
    pair = copy_pair("qwen3", tmp_path)
    edit_tensors(pair / "target", lambda tensors: tensors["model.embed_tokens.weight"][257, 5:6].fill_(30_000))
    edit_tensors(pair / "drafter", lambda tensors: tensors["fc.weight"].mul_(100))
    first_drafts = []
    for dtype in ("float32", "float16"):
        bundle = Bundle.open(export_bundle(pair / "target", pair / "drafter", pair / dtype, dtype=dtype))
        driver = Driver(models_of(bundle, backend))
        seen = record_drafts(driver.decoder.drafter)
        driver.answer([257, *ROW["prompt_ids"]], limit=8)
        assert not driver.scheduler.flights.drafter_overflowed
        assert all(tensor.isfinite().all() for tensor in state_of(driver.decoder.drafter, 0))
        first_drafts.append(seen[0][1])
    assert (first_drafts[1] - first_drafts[0]).norm() < 0.03 * first_drafts[0].norm()


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_speculation_is_lossless_against_a_quantised_target(exported, kind, backend):
    folder, answers = exported(quantize=kind), []
    for speculation in ("off", "chain", "tree"):
        with load(folder, backend=backend, speculation=speculation) as engine:
            answers.append(engine.generate(ROW["prompt"], Options(max_new_tokens=32)))
    assert answers[0].token_ids == answers[1].token_ids == answers[2].token_ids and answers[2].acceptance_length > 1
    assert (folder / "target.weights").stat().st_size < 0.3 * (exported() / "target.weights").stat().st_size


def take_rows_in_pairs(monkeypatch):
    """As the kernels for AVX-512 do, whatever this CPU is: a row that is left over gets other last bits."""
    run = onnx_runtime.OnnxRuntimeBackend._run

    def in_pairs(backend, graph, inputs, state):
        outputs = run(backend, graph, inputs, state)
        if graph in ("target", "head") and inputs[0].shape[:-1].numel() % 2:
            outputs[0].flatten(0, -2)[-1] *= 1 + 2e-7
        return outputs

    monkeypatch.setattr(onnx_runtime.OnnxRuntimeBackend, "_run", in_pairs)


@pytest.mark.parametrize(("kind", "in_pairs"), [("int8", False), ("int4", False), ("int4", True)])
def test_integer_kernels_give_the_same_bits_for_any_number_of_rows(exported, monkeypatch, kind, in_pairs):
    """They round activations, so any difference would grow."""
    if in_pairs:
        take_rows_in_pairs(monkeypatch)
    models, prompt = models_of(exported(quantize=kind), "onnxruntime"), ROW["prompt_ids"]
    plans = (PLAIN, Plan(3), Plan(8), TREE, Plan(7, branching=True))
    plain, *drafted = (Driver(models, plan).answer(prompt, limit=48, logprobs=1) for plan in plans)
    assert all(answer.logprobs == plain.logprobs for answer in drafted)
    assert min(len(answer.rounds) for answer in drafted) < 47
    for known in range(2, len(prompt), 3):
        driver = Driver(models)
        steps = record_prefills(driver)
        again = driver.finish(driver.submit_together([prompt[:known], prompt], limit=4, logprobs=1)[1])
        assert steps[0] == [known] and again.logprobs == plain.logprobs[:4]
        assert sum(map(sum, steps)) <= len(prompt)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_onnx_runtime_uses_its_integer_kernels(exported, kind, tmp_path):
    options = onnx_runtime.ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnx_runtime.ort.InferenceSession(exported(quantize=kind) / "target.onnx", options)
    kinds = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx", load_external_data=False).graph.node]
    assert kinds.count("MatMulNBits") == 16 and "DequantizeLinear" not in kinds


@given(
    st.sampled_from([("int8", 0.012), ("fp8", 0.04), ("int4", 0.13)]), st.sampled_from([32, 64, 96]), st.integers(0, 99)
)
def test_quantising_keeps_a_matrix_close(case, inputs, seed):
    matrix = torch.randn(inputs, 6, generator=torch.Generator().manual_seed(seed)) * torch.tensor(
        [0, 1e-3, 1, 1, 5, 99]
    )
    packed = rounding.quantize(matrix.T, case[0], torch.float32)
    assert (packed.scale > 0).all()
    assert (packed.expanded() - matrix.T).norm() < case[1] * matrix.norm()


def test_a_shortlist_limits_the_drafts_and_not_the_text(tmp_path):
    pair = copy_pair("qwen3", tmp_path)
    (pair / "drafter" / "shortlist.json").write_text(
        json.dumps({"token_ids": [token for token in range(272) if token != 169]})
    )
    with load(
        export_bundle(pair / "target", pair / "drafter", pair / "b", dtype="float32", draft_vocab=264),
        speculation="chain",
    ) as engine:
        updates = list(engine.stream(ROW["prompt"], Options(max_new_tokens=48)))
    assert updates[-1].result.token_ids == ROW["token_ids"] and ROW["token_ids"].count(169) > 10
    accepted = [token for update in updates for token in update.token_ids[:-1]]
    assert accepted and 169 not in accepted


def test_damage_is_named(own_bundle):
    folder = own_bundle()
    weights = folder / "drafter.weights"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(DFlashError, match=r"drafter\.weights.*cut off"):
        load(folder)
    weights.unlink()
    with pytest.raises(DFlashError, match=r"drafter\.weights is missing"):
        load(folder)
    edit_json(folder / "manifest.json", format_version=4)
    with pytest.raises(DFlashError, match=r"version 4.*Upgrade"):
        load(folder)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("way", ["manifest", "link", "graph"])
def test_no_path_leads_out_of_a_bundle(own_bundle, way, backend):
    folder = own_bundle()
    outside = shutil.copy(folder / "head.weights", folder.parent)
    if way == "manifest":
        record = json.loads((folder / "manifest.json").read_text())["files"]["head.weights"]
        edit_json(folder / "manifest.json", files={"../head.weights": record})
    elif way == "link":
        (folder / "head.weights").unlink()
        (folder / "head.weights").symlink_to(outside)
    else:
        model = onnx.load(folder / "head.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../head.weights"
        onnx.save(model, folder / "head.onnx")
        rehash(folder)
    with pytest.raises(DFlashError, match=r"not a path inside|data outside"):
        load(folder, backend=backend)


@pytest.fixture(scope="module")
def scratch_bundle(exported, tmp_path_factory):
    return shutil.copytree(exported(), tmp_path_factory.mktemp("scratch") / "bundle")


@given(data=st.data())
def test_any_manifest_runs_right_or_is_refused(exported, scratch_bundle, data):
    manifest = data.draw(mutated(json.loads((exported() / "manifest.json").read_text())))
    (scratch_bundle / "manifest.json").write_text(json.dumps(manifest))
    try:
        footprint = describe_bundle(Bundle.open(scratch_bundle))[1]
        describe_memory(footprint, Limits.from_args(footprint.stack, LimitArgs(None, 1)), None)
        result = Driver(models_of(scratch_bundle, "torch")).answer(ROW["prompt_ids"], limit=16)
    except DFlashError:
        return
    assert (result.token_ids, result.rounds[:5]) == (ROW["token_ids"][:16], ROW["rounds"][:5])


def test_int4_codes_are_transposed_on_the_device_that_takes_them(exported, monkeypatch):
    """On the host that took the 27B 100 core-seconds at every start."""
    bundle, devices, nibbles = Bundle.open(exported(quantize="int4")), set(), graphs.nibbles
    monkeypatch.setattr(graphs, "nibbles", lambda pairs: devices.add(pairs.device.type) or nibbles(pairs))
    weights = graphs.StoredWeights(bundle, "target", device=torch.device("meta"))
    assert weights.packed("layers.0.mlp.down_proj.weight").scale.is_meta and devices == {"meta"}
