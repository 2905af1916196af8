"""`verify` against planted faults. Each bundle is rehashed, as if a bug had written it that way."""

import gc
import json
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from dflash_trt import DFlashError, build_engines, export_bundle
from dflash_trt.backends.base import Backend
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.models.config import StackConfig
from dflash_trt.models.layers.linear import FusedLinear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.weighted import Source
from dflash_trt.models.targets.base import Target
from dflash_trt.ops.tree import trees
from dflash_trt.ops.tree.layout import Path
from dflash_trt.verify import checks, expected, rounds
from dflash_trt.verify.checks import findings
from tests.support.pairs import REFERENCE, copy_pair, edit_tensors, models_of, recorded, rehash
from tests.support.stand_ins import cuda, tensorrt

PROMPTS = REFERENCE / "qwen3" / "expected.jsonl"


def change_weight(folder, graph, name, change):
    tensor = next(
        t for t in onnx.load(folder / f"{graph}.onnx", load_external_data=False).graph.initializer if t.name == name
    )
    offset = int(next(entry.value for entry in tensor.external_data if entry.key == "offset"))
    values = np.memmap(
        folder / f"{graph}.weights",
        onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type),
        "r+",
        offset,
        tuple(tensor.dims),
    )
    values[:] = change(values)
    values.flush()


@pytest.mark.parametrize(
    ("name", "options", "backend"),
    [
        ("dflash2", {}, "onnxruntime"),
        ("window", {"dtype": "float16"}, "onnxruntime"),
        ("llama", {"dtype": "bfloat16"}, "torch"),
        ("qwen3", {"quantize": "int4", "draft_vocab": 256}, "onnxruntime"),
    ],
)
@pytest.mark.exhaustive(but=["dflash2-options0-onnxruntime", "llama-options2-torch"])
def test_a_sound_bundle_passes(run, exported, name, options, backend):
    assert "No fault found" in run("verify", exported(name, **options), "--backend", backend).stdout


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("graph", "name", "change"),
    [
        ("head", "lm_head.weight", lambda w: w[::-1].copy()),
        ("target", "layers.3.mlp.down_proj.weight", lambda w: w * 0.7),
        ("target", "rope.frequencies", lambda w: w**1.5),
        ("drafter", "rope.frequencies", lambda w: w ** (4 / 6)),
        ("drafter", "fc.weight", lambda w: np.roll(w, 64, axis=0)),
    ],
)
def test_wrong_weights_or_rope_are_traced_to_their_graph(run, own_bundle, dtype, graph, name, change):
    folder = own_bundle(dtype=dtype)
    change_weight(folder, graph, name, change)
    assert f"{graph}.weights has changed since export" in run("verify", folder, status=1).stderr
    rehash(folder)
    assert f"The first fault is in {graph}," in run("verify", folder, status=1).stderr


def test_a_tap_off_by_one(run, own_bundle):
    folder = own_bundle()
    model = onnx.load(folder / "target.onnx", load_external_data=False)
    sums = [node.output[0] for node in model.graph.node if node.op_type == "Add"]
    taps = next(node for node in model.graph.node if node.output[0] == "taps")
    taps.input[0] = sums[sums.index(taps.input[0]) + 2]  # a layer adds to the stream twice
    onnx.save(model, folder / "target.onnx")
    rehash(folder)
    assert (
        "target, prefill in one chunk: taps off by"
        in run("verify", folder, "--backend", "onnxruntime", status=1).stderr
    )


def test_an_overflow(run, own_bundle):
    folder = own_bundle(dtype="float16")
    change_weight(folder, "drafter", "layers.0.mlp.down_proj.weight", lambda w: np.full_like(w, 6e4))
    rehash(folder)
    assert (
        "drafter, hidden states: draft_hidden not finite"
        in run("verify", folder, "--backend", "torch", status=1).stderr
    )


def test_every_built_shape_and_cuda_graphs_are_checked(own_bundle, monkeypatch):
    tensorrt.install(monkeypatch)
    bundle = Bundle.open(own_bundle())
    build_engines(bundle.folder, kv_inject="native", max_model_len=256, max_num_seqs=2)

    def last_finding():
        models = models_of(bundle, "tensorrt", max_num_seqs=2)
        cuda.enable_graphs(monkeypatch, models.backend)
        return findings(bundle, models)[-1]

    assert str(last_finding()) == "round, CUDA graphs on and off: the same tokens and rounds"
    with monkeypatch.context() as patch:  # a graph that froze something
        patch.setattr(cuda.Graph, "replay", lambda graph: [step() for step in graph.steps[len(graph.steps) // 2 :]])
        assert (last_finding().graph, last_finding().verdict) == ("round", "fault")
    convert = tensorrt.to_torch
    monkeypatch.setattr(tensorrt, "to_torch", lambda array: convert(array) * (1 + (array.shape == (2, 12, 128))))
    assert "taps off by 1 with 2 slots, tree:12" in str(last_finding())


def test_low_acceptance_is_diagnosed(run, exported, tmp_path):
    output = run("verify", exported(), "--prompts", PROMPTS).stdout
    assert "Draft position" in output and "another target" not in output

    pair = copy_pair("qwen3", tmp_path)
    edit_tensors(pair / "drafter", lambda tensors: tensors["norm.weight"].copy_(torch.tensor([1, -1]).repeat(32) * -1))
    template = pair / "target" / "chat_template.jinja"
    template.write_text(template.read_text() + "{% if enable_thinking is false %}<think></think>{% endif %}")
    (tmp_path / "prompts.json").write_text(json.dumps([row["prompt"] for row in recorded("qwen3")]))
    folder = export_bundle(pair / "target", pair / "drafter", pair / "bundle", dtype="float32")
    output = run("verify", folder, "--prompts", tmp_path / "prompts.json").stdout
    assert "another target" in output and "With --no-thinking the acceptance length is" in output


def misread_rope_base(monkeypatch):
    read = StackConfig.stack_fields
    monkeypatch.setattr(
        StackConfig, "stack_fields", lambda c: read(c) | {"rope": read(c)["rope"] | {"rope_theta": 1e3}}
    )


def swapped_matrices(monkeypatch):
    source = FusedLinear.source

    def swapped(module, name, shape):
        parts = source(module, name, shape).parts
        return Source(dict(reversed(parts.items())) if "layers.2.mlp" in name else parts)

    monkeypatch.setattr(FusedLinear, "source", swapped)


def norm_off_by_one(monkeypatch):
    """As when a family's norm is 1 + w and we take it to be w, or the reverse."""
    monkeypatch.setattr(RMSNorm, "source", lambda _, name, shape: Source({name: shape}, lambda weight: weight - 1))


def tap_one_layer_off(monkeypatch):
    init = Target.__init__
    monkeypatch.setattr(Target, "__init__", lambda model, s, taps: init(model, s, tuple(tap + 1 for tap in taps)))


FAULTS = [misread_rope_base, swapped_matrices, norm_off_by_one, tap_one_layer_off]


@pytest.mark.parametrize("plant", FAULTS)
def test_export_refuses_a_fault_in_our_own_definition(tmp_path, monkeypatch, plant):
    plant(monkeypatch)
    options = {"dtype": "bfloat16", "quantize": "int4"}  # whose rounding is the likeliest to hide it
    with pytest.raises(DFlashError, match="than Transformers does"):
        export_bundle(REFERENCE / "qwen3" / "target", REFERENCE / "qwen3" / "drafter", tmp_path / "bundle", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("plant", FAULTS)
def test_verify_finds_such_a_fault_from_the_stored_results(run, tmp_path, monkeypatch, plant):
    with monkeypatch.context() as patch:
        plant(patch)
        patch.setattr(expected, "relative_error", lambda *_: 0)  # as if export had not compared
        bundle = export_bundle(
            REFERENCE / "qwen3" / "target", REFERENCE / "qwen3" / "drafter", tmp_path / "b", dtype="float16"
        )
    result = run("verify", bundle, "--backend", "onnxruntime", status=1)
    assert "The first fault is in target" in result.stderr and "results are from Transformers" in result.stdout


def test_the_stored_results_are_those_of_transformers_with_large_weights_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_trt.models.layers.weighted.LARGE_WEIGHT", 1000)
    pair = REFERENCE / "llama"
    stored = load_file(
        export_bundle(pair / "target", pair / "drafter", tmp_path / "b", dtype="float32") / "expected.safetensors"
    )
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(pair / "target")(stored["tokens"][None]).logits[0]
    torch.testing.assert_close(stored["logits"], logits, atol=1e-4, rtol=1e-4)


def test_comparing_our_definition_with_itself_takes_a_flag(run, tmp_path, monkeypatch):
    def unknown(*_, **__):
        raise ValueError("Unrecognized model identifier")

    monkeypatch.setattr(AutoConfig, "for_model", unknown)
    pair = ("--model", REFERENCE / "qwen3" / "target", "--draft", REFERENCE / "qwen3" / "drafter")
    assert "--trust-own-definition" in run("export", *pair, "--output", tmp_path / "b", status=1).stderr
    assert not list(tmp_path.iterdir())
    assert (
        "Transformers cannot run" in run("export", *pair, "--output", tmp_path / "b", "--trust-own-definition").stderr
    )
    assert "own definition, not Transformers" in run("verify", tmp_path / "b").stdout


def test_a_round_that_accepts_a_wrong_draft_is_a_fault(run, exported, monkeypatch):
    bundle = exported()
    monkeypatch.setattr(trees, "accept_chain", lambda chain, chosen, longest: Path(chosen[:, 0] * 0 + 2, longest))
    assert "The first fault is in round, tokens" in run("verify", bundle, status=1).stderr


def test_a_token_within_the_rounding_error_is_a_near_tie(run, exported, monkeypatch):
    bundle, score = exported(dtype="float16"), rounds.answer_logits

    def with_a_close_rival(*arguments):
        logits = score(*arguments)
        logits[:, -1] = logits.amax(-1) + 1e-4
        return logits

    monkeypatch.setattr(rounds, "answer_logits", with_a_close_rival)
    assert "A near-tie is rounding" in run("verify", bundle).stdout


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_moe"])
@pytest.mark.exhaustive(but=["qwen3_5"])
def test_in_half_precision_only_a_small_share_of_rows_may_be_wrong(run, exported, monkeypatch, name):
    bundle, forward = exported(name, dtype="float16"), Target.forward
    assert "No fault found" in run("verify", bundle, "--backend", "torch").stdout

    def with_two_rows_in_five_wrong(*arguments, **keywords):
        hidden, taps, *others = forward(*arguments, **keywords)
        is_wrong = torch.arange(taps.shape[1]) % 5 >= 3
        return hidden, torch.where(is_wrong[:, None], -taps, taps), *others

    monkeypatch.setattr(Target, "forward", with_two_rows_in_five_wrong)
    assert "The first fault is in target" in run("verify", bundle, "--backend", "torch", status=1).stderr


def test_the_checks_hold_one_state_at_a_time(exported, monkeypatch):
    bundle, alive, most, new_state = Bundle.open(exported("qwen3_5")), weakref.WeakSet(), [], Backend.new_state

    def counted(backend, graph, slots):
        state = new_state(backend, graph, slots)
        if graph == "target":
            alive.add(state)
            most.append(len(alive))
        return state

    monkeypatch.setattr(Backend, "new_state", counted)
    gc.disable()  # nothing may wait for it
    try:
        assert findings(bundle, models_of(bundle))[-1].verdict == "ok"
    finally:
        gc.enable()
    assert most == [1] * 4


@pytest.mark.parametrize(("dtype", "compiles"), [("float32", True), ("bfloat16", False)])
def test_the_kernels_for_a_cpu_are_compiled_beside_an_export_that_can_use_them(monkeypatch, dtype, compiles):
    threads = []
    monkeypatch.setattr(checks, "native_library", lambda: threads.append(threading.current_thread()))
    with checks.compiling_our_kernels(SimpleNamespace(dtype=dtype)):
        pass
    assert len(threads) == compiles and threading.current_thread() not in threads
