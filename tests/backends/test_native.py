"""Our kernels for a CPU, as operators of ONNX Runtime."""

import platform
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt import DFlashError, export_bundle
from dflash_trt.backends.onnxruntime import backend
from dflash_trt.backends.onnxruntime.gemm_problem import CpuGemmProblem
from dflash_trt.backends.onnxruntime.native.library import DOMAIN, native_library
from dflash_trt.backends.onnxruntime.native.matrices import Narrow
from dflash_trt.backends.onnxruntime.native.rewriting import Operators
from dflash_trt.backends.onnxruntime.sessions import new_session
from dflash_trt.base.onnx_builder import FLOAT, INT64, OPSET, Builder
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.autotune import choose_kernel
from dflash_trt.quant.rounding import quantize
from dflash_trt.verify.checks import findings
from tests.support.device_checks import check_recorded_rounds
from tests.support.driving import Driver
from tests.support.pairs import copy_pair, edit_tensors, models_of, recorded, rehash

# Without AVX-512 there are half the lanes and rows, and the oldest has no fused multiply-add.
# For Zen, GCC would choose not to fuse it in a loop over one row.
OTHER_PROCESSORS = ["-march=znver2", "-march=x86-64"] if platform.machine() == "x86_64" else []
every_processor = pytest.mark.parametrize("target", [(), *zip(OTHER_PROCESSORS)], ids=str)


def product_with(matrix, library, experts=1, threads=2):
    """A function of x, and of the chosen experts if there are several."""
    operators, g = Operators(library, threads), Builder()
    inputs = [ir.val("x", FLOAT), ir.val("chosen", INT64)][: 1 + (experts > 1)]
    result = operators.gemm(g, operators.held(Narrow.of(matrix, experts)), *inputs)
    graph = ir.Graph(inputs, [result], nodes=g.nodes, opset_imports={"": OPSET, DOMAIN: 1}, name="product")
    session = new_session(ir.Model(graph, ir_version=10), Path(), threads, library, False)

    def gemm(*tensors, _kept=operators):
        feed = {value.name: tensor.numpy() for value, tensor in zip(inputs, tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return gemm


def stored_as(kind, outputs, inputs):
    """The matrix as a bundle gives it, and its values. Some are below float16's normal range."""
    values = torch.randn(outputs, inputs) * 10.0 ** torch.randint(-6, 1, (outputs, inputs))
    if kind in ("int8", "fp8"):
        return (packed := quantize(values, kind, torch.float32)), packed.expanded()
    return (values := values.to(getattr(torch, kind)).float()), values


KINDS = st.sampled_from(["bfloat16", "float16", "int8", "fp8"])


@every_processor
@settings(max_examples=40)
@given(KINDS, st.integers(1, 100), st.sampled_from([2, 34, 128]), st.integers(1, 40))
def test_a_product_is_right_and_a_row_has_the_same_bits_alone(target, kind, outputs, inputs, rows):
    torch.manual_seed(0)
    library, (matrix, values), x = native_library(*target), stored_as(kind, outputs, inputs), torch.randn(rows, inputs)
    found = product_with(matrix, library)(x)
    assert ((found - x.double() @ values.double().T).abs() <= 2e-6 * (x.abs() @ values.abs().T)).all()
    alone = product_with(matrix, library, threads=1)
    assert torch.equal(found, torch.cat([alone(row) for row in x.split(1)]))


@every_processor
@settings(max_examples=20)
@given(KINDS, st.integers(1, 30), st.booleans())
def test_each_row_goes_through_its_own_experts(target, kind, rows, shares_a_row):
    torch.manual_seed(0)
    matrix, values = stored_as(kind, 5 * 40, 16)
    x, chosen = torch.randn(rows, 1 if shares_a_row else 3, 16), torch.randint(4, (rows, 3))
    product = product_with(matrix, native_library(*target), experts=5)
    torch.testing.assert_close(product(x, chosen), (values.view(5, 40, 16)[chosen] @ x[..., None])[..., 0])


def test_inputs_that_do_not_fit_are_refused():
    product = product_with(torch.ones(8, 4), native_library(), experts=2)
    for width, expert in ((6, 0), (4, 2), (4, -1)):
        with pytest.raises(Exception, match="do not fit"):
            product(torch.ones(1, 1, width), torch.tensor([[expert]]))


def test_a_matrix_that_would_be_rounded_stays_in_float32():
    matrix = torch.ones(100, 100)
    matrix[99, 99] += 2**-20
    assert Operators(native_library(), 1).held(Narrow.of(matrix, 1)) is None
    assert Narrow.of(matrix.flip(0, 1), 1) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
def test_both_candidates_of_the_trial_are_right(dtype):
    problem = CpuGemmProblem(dtype, 64, 96, 1, native_library(), dtype == torch.int8)
    assert choose_kernel(problem, torch.float32, torch.device("cpu"), afresh=True).reason.count("is right") == 2


@pytest.fixture(scope="module", params=["qwen3", "gpt_oss"])
def in_16_bits(request, tmp_path_factory):
    def round_all(tensors):
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})

    pair = copy_pair(request.param, tmp_path_factory.mktemp("pair"))
    edit_tensors(pair / "target", round_all)
    return Bundle.open(export_bundle(pair / "target", pair / "drafter", pair / "bundle", dtype="float32"))


def on_our_kernels(monkeypatch, bundle, target=()):
    """Whatever a trial would say of such small matrices. Also gives the kinds of the target's nodes."""
    kinds = []

    def noting(model, *others):
        kinds.append([node.op_type for node in model.graph])
        return new_session(model, *others)

    monkeypatch.setattr(backend, "native_library", lambda: native_library(*target))
    monkeypatch.setattr(backend.OnnxRuntimeBackend, "_is_faster_with_ours", lambda *_: True)
    monkeypatch.setattr(backend, "new_session", noting)
    return models_of(bundle, "onnxruntime", max_num_seqs=2), kinds[0]


@every_processor
def test_a_model_on_our_kernels_gives_the_results_of_transformers(in_16_bits, monkeypatch, target):
    models, kinds = on_our_kernels(monkeypatch, in_16_bits, target)
    layers = in_16_bits.manifest.target.layers
    assert kinds.count("Attend") == layers and kinds.count("Product") >= 4 * layers
    assert {finding.verdict for finding in findings(in_16_bits, models)} == {"ok"}


@every_processor
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_logits_have_the_same_bits_with_any_plan(exported, monkeypatch, kind, target):
    models, kinds = on_our_kernels(monkeypatch, Bundle.open(exported(quantize=kind)), target)
    assert "DequantizeLinear" not in kinds and not models.backend.capabilities.quantizes_activations
    prompt, plans = recorded("qwen3")[0]["prompt_ids"], (PLAIN, Plan(3), Plan(16, branching=True))
    plain, *drafted = (Driver(models, plan).answer(prompt, limit=48, logprobs=1) for plan in plans)
    assert all(answer.logprobs == plain.logprobs and len(answer.rounds) < 47 for answer in drafted)


@pytest.mark.parametrize("compiler", ["absent-compiler", "false"])
def test_without_a_compiler_onnx_runtime_does_all_the_work(exported, monkeypatch, tmp_path, caplog, compiler):
    bundle = Bundle.open(exported())
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(backend, "native_library", native_library.__wrapped__)
    models = models_of(bundle, "onnxruntime")
    assert "kernels for the CPU are not used" in caplog.text and "our kernels" not in models.backend.description
    check_recorded_rounds(models, "qwen3")


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: data[:5000].ljust(len(data), b"\0")])
def test_a_damaged_library_is_compiled_again(monkeypatch, tmp_path, damage):
    whole, compiled = native_library().path.read_bytes(), []

    def compile_quickly(command, **_):
        compiled.append(Path(command[-1]).write_bytes(whole))
        return SimpleNamespace(returncode=0)

    def load_if_whole(path):
        assert Path(path).read_bytes() == whole  # or the real loader would end this process
        return SimpleNamespace(panel_outputs=lambda: 1)

    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path))
    monkeypatch.setattr("subprocess.run", compile_quickly)
    monkeypatch.setattr("ctypes.CDLL", load_if_whole)
    native_library.__wrapped__().path.write_bytes(damage(whole))
    assert native_library.__wrapped__() and native_library.__wrapped__() and len(compiled) == 2


def test_a_bundle_cannot_name_our_operators(own_bundle):
    """Their nodes hold addresses."""
    path = (folder := own_bundle()) / "head.onnx"
    model = onnx.load(path, load_external_data=False)
    model.graph.node.append(onnx.helper.make_node("Product", ["hidden"], ["other"], domain=DOMAIN, settings=8))
    onnx.save(model, path)
    rehash(folder)
    with pytest.raises(DFlashError, match="Export the bundle anew"):
        models_of(folder, "onnxruntime")
