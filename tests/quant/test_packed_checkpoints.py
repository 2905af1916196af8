"""Checkpoints that come quantised, as each format's own library writes them."""

import json
import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from dflash_trt import DFlashError, build_engines, export_bundle
from dflash_trt.backends.torch import backend as pytorch
from dflash_trt.base.device import CPU, Gpu
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import Config
from dflash_trt.checkpoints.layouts import Gptq
from dflash_trt.ops.autotune import KernelChoice
from dflash_trt.ops.gemm.library import nvfp4_scales
from dflash_trt.ops.operation import TORCH
from dflash_trt.runtime.sizing.plan import Footprint
from tests.support.driving import Driver, record_drafts, target_results
from tests.support.pairs import HYBRID, QUANTISED, REFERENCE, copy_pair, edit_json, edit_tensors, models_of, recorded
from tests.support.stand_ins import libraries, tensorrt
from tests.support.write_quantised import block_fp8

NAME = "qwen3_5-w4a16"
TARGET, DRAFTER = REFERENCE / NAME / "target", REFERENCE / HYBRID / "drafter"
STATED = json.loads((TARGET / "config.json").read_text())["quantization_config"]
MLP = "model.language_model.layers.1.mlp"
# How each case's first `o_proj`, or else its first experts, are to lie in the bundle.
FORMATS = {
    "ct-int4-zeros": "int4 (groups of 32, with zeros)",
    "ct-int8": "int8 (groups of 32)",
    "ct-fp8": "fp8",
    "ct-fp8-blocks": "fp8 (groups of 64)",
    "ct-nvfp4": "fp4 (groups of 16)",
    "ct-mxfp4": "fp4 (groups of 32)",
    "awq": "int4 (groups of 32, with zeros)",
    "gptq": "int4 (groups of 32, with zeros)",
    "gptq-int8": "int8 (groups of 32, with zeros)",
    "auto-round": "int4 (groups of 32, with zeros)",
    "fp8": "fp8 (groups of 32)",
    "modelopt": "fp8",
    "mxfp4": "fp4 (groups of 32)",
}


def write_case(name, folder):
    """Gives the pair's folder, its prompt, and the logits after that."""
    case, tensors = (
        json.loads((QUANTISED / name / "case.json").read_text()),
        load_file(QUANTISED / name / "tensors.safetensors"),
    )
    pair, logits = copy_pair(case["base"], folder), tensors.pop("logits")

    def replace(stored):
        for key in tensors:
            stored.pop(
                re.sub(r"_(blocks|scales)$", "", key) if name == "mxfp4" else f"{key.rpartition('.')[0]}.weight", None
            )
        stored.update(tensors)

    edit_tensors(pair / "target", replace)
    edit_json(pair / "target", quantization_config=case["quantization_config"])
    return pair, recorded(case["base"])[-1]["prompt_ids"], logits


@pytest.fixture(scope="module")
def exported_case(tmp_path_factory):
    @cache
    def export(name, dtype="float32"):
        pair, prompt, logits = write_case(name, tmp_path_factory.mktemp(name))
        return Bundle.open(export_bundle(pair / "target", None, pair / "b", dtype=dtype)), prompt, logits

    return export


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_stays_compressed_and_gives_its_librarys_logits(exported_case, monkeypatch, name):
    monkeypatch.setattr(pytorch, "MOST_EXPANDED_BYTES", 0)
    bundle, prompt, expected = exported_case(name)
    for backend in ("onnxruntime", "torch"):
        models = models_of(bundle, backend)
        # compressed-tensors expands its 4-bit floats in bfloat16.
        tolerance = 0.1 if name in ("ct-nvfp4", "ct-mxfp4") else 2e-3
        torch.testing.assert_close(target_results(models, prompt)[0], expected, atol=tolerance, rtol=0)

    matrix = "mlp.experts.down_proj" if name == "mxfp4" else "self_attn.o_proj"
    assert str(bundle.manifest.came_quantised["target"][f"layers.0.{matrix}"]) == FORMATS[name]
    assert models.backend.modules["target"].get_submodule(f"layers.0.{matrix}").packed
    assert bool(models.backend.modules["head"].lm_head.packed) == (name in ("ct-int4-zeros", "modelopt"))
    stated = Config(json.loads((bundle.folder / "tokenizer" / "config.json").read_text()), name).quantization
    assert str(stated.format_of(f"model.layers.0.{matrix}.weight")) == FORMATS[name]


@pytest.mark.parametrize(("name", "form"), [("awq", "native"), ("awq", "plugin"), ("mxfp4", "plugin")])
@pytest.mark.exhaustive(but=["awq-native", "mxfp4-plugin"])
def test_quantised_experts_on_tensorrt(exported_case, monkeypatch, name, form):
    tensorrt.install(monkeypatch, "10.15.1", sm=90)
    monkeypatch.setattr("dflash_trt.verify.checks.check_engines", lambda *_: None)  # minutes, in the interpreter
    bundle, prompt, expected = exported_case(name)
    build_engines(bundle.folder, kv_inject=form, max_model_len=128, max_num_seqs=1)
    torch.testing.assert_close(target_results(models_of(bundle, "tensorrt"), prompt)[0], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("name", "sm"), [("awq", 86), ("modelopt", 120)])
@pytest.mark.exhaustive(but=["awq-86"])
def test_they_build_with_tensorrt_rtx(exported_case, name, sm):
    pytest.importorskip("tensorrt_rtx")
    assert (build_engines(exported_case(name, "float16")[0].folder, sm=sm, max_num_seqs=1) / "head.engine").exists()


def test_a_format_that_the_gpu_lacks_is_refused_and_can_be_recoded(exported_case, tmp_path, run):
    pytest.importorskip("tensorrt_rtx")
    assert (
        "--quantize int4, which recodes"
        in run("build", exported_case("ct-nvfp4")[0].folder, "--sm", 89, status=1).stderr
    )
    pair, _, _ = write_case("ct-fp8-blocks", tmp_path)
    notes = run("export", "--model", pair / "target", "--quantize", "int8", "--output", pair / "b").stderr
    assert re.search(r"4 quantised matrices of the target were recoded to int8, .* by 0\.[3-9]%", notes)
    assert StoredWeights(Bundle.open(pair / "b"), "target").packed("layers.0.mlp.down_proj.weight").kind == "int8"


@pytest.mark.parametrize("name", ["ct-nvfp4", "modelopt"])
def test_nvfp4s_own_scales_come_back_from_a_bundle_in_bfloat16(name):
    tensors = load_file(QUANTISED / name / "tensors.safetensors")
    stored = [scale.float() for key, scale in tensors.items() if scale.dtype == torch.float8_e4m3fn and "scale" in key]
    assert stored
    for scales in stored:
        found, factor = nvfp4_scales((scales * 0.000731).bfloat16())
        torch.testing.assert_close(found.float() * factor[:, None], scales * 0.000731, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("name", "suffix", "largest"), [("ct-fp8", "input_scale", 0.5), ("ct-nvfp4", "input_global_scale", 8.0)]
)
def test_the_scales_of_the_inputs_reach_the_library(tmp_path, monkeypatch, name, suffix, largest):
    pair, prompt, _ = write_case(name, tmp_path)
    stated = {
        f"model.layers.0.self_attn.{part}_proj.{suffix}": torch.tensor([0.5**n]) for n, part in enumerate("qkv", 1)
    }
    edit_tensors(pair / "target", lambda stored: stored.update(stated))
    bundle = Bundle.open(export_bundle(pair / "target", None, pair / "b", dtype="float32"))
    assert bundle.manifest.input_scales["layers.0.self_attn.qkv_proj"] == largest

    def rounding(problem, *_):
        return KernelChoice([TORCH, *problem.libraries(torch.float32, True)][-1], "")

    libraries.install(monkeypatch)
    monkeypatch.setattr(pytorch, "MOST_EXPANDED_BYTES", 0)
    monkeypatch.setattr("dflash_trt.ops.gemm.library.find_gpu", lambda: Gpu(CPU, 120))
    monkeypatch.setattr("dflash_trt.backends.base.choose_kernel", rounding)
    models = models_of(bundle, "torch", quantize_activations=True)
    given = models.backend.modules["target"].layers[0].self_attn.qkv_proj.packed._layer._tensors
    assert [float(tensor) for key, tensor in given.items() if "input" in key] == [largest]
    assert target_results(models, prompt)[0].isfinite().all()


def test_the_drafter_shares_a_quantised_head(tmp_path):
    pair, _, _ = write_case("ct-int4-zeros", tmp_path)
    bundle = Bundle.open(export_bundle(pair / "target", pair / "drafter", pair / "b", dtype="float32", draft_vocab=256))
    head, own = (StoredWeights(bundle, graph).packed("lm_head.weight") for graph in ("head", "draft_head"))
    rows = load_file(bundle.path("tables.safetensors"))["draft_vocabulary"]
    assert own.kind == "int4" and torch.equal(own.expanded(), head.expanded()[rows])


def test_a_drafter_that_comes_quantised_stays_so_and_drafts_as_its_values_do(tmp_path):
    def drafts(name, change, **config):
        pair = copy_pair("qwen3", tmp_path / name)
        edit_tensors(pair / "drafter", lambda stored: [change(stored, key) for key in list(stored) if "mlp" in key])
        edit_json(pair / "drafter", **config)
        bundle = Bundle.open(export_bundle(pair / "target", pair / "drafter", pair / "b", dtype="float32"))
        driver = Driver(models_of(bundle, "onnxruntime"))
        seen = record_drafts(driver.decoder.drafter)
        driver.answer(recorded("qwen3")[0]["prompt_ids"])
        return StoredWeights(bundle, "drafter").packed("layers.0.mlp.down_proj.weight"), seen

    def as_codes(stored, key):
        stored |= {key.removesuffix(".weight") + end: part for end, part in block_fp8(stored[key].float())[0].items()}

    def as_values(stored, key):
        stored[key] = block_fp8(stored[key].float())[1]

    packed, found = drafts(
        "codes", as_codes, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}
    )
    assert packed.kind == "fp8" and found
    torch.testing.assert_close(found, drafts("values", as_values)[1], atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return Bundle.open(export_bundle(TARGET, DRAFTER, tmp_path_factory.mktemp("packed") / "b", dtype="float32"))


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_it_gives_transformers_tokens(bundle, monkeypatch, backend):
    monkeypatch.setattr(pytorch, "MOST_EXPANDED_BYTES", 0)
    driver = Driver(models_of(bundle, backend))
    for row in recorded(NAME):
        assert driver.answer(row["prompt_ids"], limit=len(row["token_ids"])).token_ids == row["token_ids"]


def test_its_own_scales_are_kept_and_its_head_is_not_rounded(bundle):
    scale = StoredWeights(bundle, "target").packed("layers.1.mlp.down_proj.weight").scale
    assert torch.equal(scale, load_file(TARGET / "model.safetensors")[f"{MLP}.down_proj.weight_scale"])
    assert StoredWeights(bundle, "head").packed("lm_head.weight") is None
    files = [
        file.size for name, file in bundle.manifest.files.items() if name.endswith(("weights", "tables.safetensors"))
    ]
    assert Footprint.of(bundle.manifest).weights_bytes == pytest.approx(sum(files), rel=0.01)


def test_the_drafter_and_its_copy_of_the_head_are_rounded_unless_that_is_declined(bundle, tmp_path):
    for graph, name in (
        ("drafter", "layers.0.mlp.down_proj"),
        ("context", "layers.0.self_attn.kv_proj"),
        ("draft_head", "lm_head"),
    ):
        assert StoredWeights(bundle, graph).packed(f"{name}.weight").kind == "int4"
    exact = Bundle.open(export_bundle(TARGET, DRAFTER, tmp_path / "b", dtype="float32", quantize="none"))
    assert "draft_head" not in exact.manifest.graphs
    assert not StoredWeights(exact, "drafter").packed("layers.0.mlp.down_proj.weight")

    def first_drafts(of):
        driver = Driver(models_of(of, "torch"))
        seen = record_drafts(driver.decoder.drafter)
        driver.answer(recorded(NAME)[0]["prompt_ids"], limit=3)
        return seen[0][1]

    assert 0.9 < torch.cosine_similarity(first_drafts(bundle), first_drafts(exact)).mean() < 0.9999


@pytest.mark.exhaustive
def test_quantize_adds_the_head_and_the_drafter(bundle, tmp_path, run):
    smaller = Bundle.open(export_bundle(TARGET, DRAFTER, tmp_path / "b", dtype="float16", quantize="int4"))
    assert StoredWeights(smaller, "head").packed("lm_head.weight")
    ours, theirs = (StoredWeights(b, "target").packed("layers.1.mlp.gate_up_proj.weight") for b in (smaller, bundle))
    assert torch.equal(ours.codes, theirs.codes)
    assert "stored results are from Transformers" in run("verify", smaller.folder).stdout


def with_weights(**changes):
    group = STATED["config_groups"]["group_0"]
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes', which is not read"),
        ({"quant_method": "gptq", "format": ..., "bits": 4, "desc_act": True}, "desc_act"),
        ({"quant_method": "gptq", "bits": 3}, "bits"),
        ({"quant_method": "awq", "format": ..., "version": "gemv"}, "version"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo"),
        ({"format": "marlin-24"}, "format"),
        ({"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (with_weights(num_bits=2), "num_bits"),
        (with_weights(actorder="group"), "actorder"),
    ],
)
def test_other_formats_are_refused_from_the_config(tmp_path, change, message):
    target = copy_pair(NAME, tmp_path) / "target"
    edit_json(target, quantization_config=change)
    (target / "model.safetensors").unlink()
    with pytest.raises(DFlashError, match=f"{message}.*Use the unquantised checkpoint"):
        export_bundle(target, DRAFTER, tmp_path / "b")


DELTA_NET, INT4 = "model.language_model.layers.0.linear_attn", with_weights(group_size=128)["config_groups"]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (STATED | {"config_groups": INT4, "ignore": [DELTA_NET]}, "int4 (groups of 128)"),
        (STATED | {"ignore": [f"{DELTA_NET}.out_proj"]}, "None"),
        (STATED | {"config_groups": INT4 | {"attention": {"weights": None}}, "ignore": []}, "int4 (groups of 128)"),
        (STATED | {"ignore": ["re:.*"], "sparsity_config": {"format": "dense"}}, "None"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "fp8 (groups of 128)"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_MXFP4"}, "fp4 (groups of 32)"),
        ({"quant_library": "modelopt", "quant_algo": "FP8", "ignore": [f"{DELTA_NET}*"]}, "None"),
        (
            {"quant_method": "gptq", "bits": 4, "desc_act": True, "meta": {"static_groups": True}},
            "int4 (groups of 128)",
        ),
    ],
)
def test_configs_as_older_releases_of_the_libraries_wrote_them(stated, expected):
    formats = Config({"quantization_config": stated}, "A config").quantization
    assert str(formats.format_of("model.layers.0.linear_attn.out_proj.weight")) == expected


def test_modelopts_own_file_counts_if_the_config_says_nothing(tmp_path):
    target = copy_pair("qwen3", tmp_path) / "target"
    stated = {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1*"]}
    (target / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    formats = Checkpoint(target).config.quantization
    found = [str(formats.format_of(f"model.layers.{layer}.mlp.up_proj.weight")) for layer in (0, 1)]
    assert found == ["fp4 (groups of 16)", "None"]


def test_a_gptq_zero_of_0_leaves_its_neighbour_alone(tmp_path):
    pair, _, _ = write_case("gptq", tmp_path)
    edit_tensors(pair / "target", lambda tensors: tensors[f"{UP}.qzeros"].fill_(0x18888880 - 0x11111111))
    zeros = Gptq(Checkpoint(pair / "target"), UP).zero()
    assert (zeros[:8, 0] + 8).tolist() == [0, 8, 8, 8, 8, 8, 8, 1]


def test_tensors_that_text_does_not_need_are_left_out(bundle, tmp_path):
    attention = "model.language_model.layers.3.self_attn"
    unused = ("model.language_model.visual.pos_embed.weight", f"{attention}.k_proj.k_bias", f"{MLP}.activation_scale")
    target = copy_pair(NAME, tmp_path) / "target"
    edit_tensors(target, lambda tensors: tensors.update({name: torch.ones(1) for name in unused}))
    files = Bundle.open(export_bundle(target, DRAFTER, tmp_path / "b", dtype="float32")).manifest.files
    assert files["target.weights"] == bundle.manifest.files["target.weights"]


def test_matrices_that_are_computed_as_one_stay_plain_if_their_formats_differ(tmp_path):
    def unpack_the_gate(tensors):
        for suffix in ("packed", "scale", "shape"):
            del tensors[f"{MLP}.gate_proj.weight_{suffix}"]
        tensors[f"{MLP}.gate_proj.weight"] = torch.ones(96, 64) / 50

    target = copy_pair(NAME, tmp_path) / "target"
    edit_tensors(target, unpack_the_gate)
    weights = StoredWeights(Bundle.open(export_bundle(target, DRAFTER, tmp_path / "b", dtype="float32")), "target")
    assert weights.packed("layers.1.mlp.down_proj.weight") and not weights.packed("layers.1.mlp.gate_up_proj.weight")


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ct-int8", {"weight_scale": None}, "up_proj.weight` is missing"),
        ("ct-int8", {"weight_g_idx": torch.zeros(64)}, "g_idx` is not part"),
        ("ct-int8", {"weight_scale": torch.ones(96, 3)}, "3 scales do not cut 64"),
        ("ct-fp8", {"weight_scale": None}, "lacks its scales"),
        ("ct-fp8", {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale` is not part"),
        ("ct-fp8", {"weight_scale": torch.full((96, 1), torch.nan)}, "not finite"),
        ("gptq", {"g_idx": torch.arange(64) % 2}, "not adjacent"),
    ],
)
def test_tensors_that_do_not_fit_together_are_refused(tmp_path, name, change, message):
    def apply(tensors):
        for suffix, tensor in change.items():
            tensors.pop(f"{UP}.{suffix}") if tensor is None else tensors.update({f"{UP}.{suffix}": tensor})

    pair, _, _ = write_case(name, tmp_path)
    edit_tensors(pair / "target", apply)
    with pytest.raises(DFlashError, match=message):
        export_bundle(pair / "target", None, tmp_path / "b")
