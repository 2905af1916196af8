"""Every Triton kernel against its torch function: in the interpreter, or on the GPU if there is one."""

from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt import Options
from dflash_trt.backends.torch import backend as pytorch
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.decode.plan import Plan
from dflash_trt.models.layers.linear import matrices
from dflash_trt.ops.attention import attention, launches, library, pages
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.layout import AttentionSpec, sparse_layout, tree_layout
from dflash_trt.ops.attention.operation import kv_inject_by
from dflash_trt.ops.autotune import choose_kernel
from dflash_trt.ops.delta.operation import CommitProblem, DeltaProblem
from dflash_trt.ops.experts import mixing, routed
from dflash_trt.ops.experts.choices import Choices
from dflash_trt.ops.experts.operation import ExpertsProblem
from dflash_trt.ops.gemm.gemm import quantized_gemm
from dflash_trt.ops.gemm.launches import gemm
from dflash_trt.ops.launch import Kernel
from dflash_trt.ops.operation import TORCH, TRITON, Random
from dflash_trt.ops.sampling import sampling
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees
from dflash_trt.ops.tree.layout import chain_layout
from dflash_trt.quant.packed import Packed
from tests.support.attention_cases import TOLERANCES, assert_equals_torch, make_case
from tests.support.driving import Driver, same_answer
from tests.support.effort import examples
from tests.support.pairs import REFERENCE, models_of, recorded, torch_models
from tests.support.stand_ins import cuda
from tests.support.strategies import drafts

pytest.importorskip("triton")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@settings(max_examples=examples(30))
@given(
    st.integers(0, 999),
    st.lists(st.sampled_from([0, 1, 7, 31, 32, 100, 290]), min_size=1, max_size=2),
    st.sampled_from([1, 2, 16, 32, 33, 50]),
    st.sampled_from([{}, {}, {"window": 5}, {"window": 5, "ring": True}, {"window": 70, "ring": True}]),
    st.sampled_from([{}, {"context": 9}, {"norm": False, "group": 1}, {"turned": 8, "group": 3}]),
)
def test_attention_over_lengths_trees_and_windows_with_nan_in_unused_rows(seed, positions, rows, window, variant):
    case = make_case(seed, positions, rows, **window, **variant)
    assert_equals_torch(case, case.run(launches, DEVICE, unused=torch.nan))


@pytest.mark.parametrize("dtype", list(TOLERANCES))
@pytest.mark.parametrize("size", [64, 80, 128, 256, 512])
def test_attention_in_every_type_and_head_size(dtype, size):
    case = make_case(0, [0, 40], 5, dtype, size)
    assert_equals_torch(case, case.run(launches, DEVICE, unused=torch.nan))


@settings(max_examples=examples(20))
@given(
    st.integers(0, 999),
    st.lists(st.sampled_from([0, 1, 31, 32, 100, 290]), min_size=1, max_size=2),
    st.sampled_from([1, 16, 33, 50]),
    st.sampled_from([{}, {"context": 9}, {"size": 8}, {"size": 80, "group": 3}, {"size": 128}, {"size": 256}]),
    st.sampled_from(list(TOLERANCES)),
    st.booleans(),
)
def test_attention_through_pages_in_any_order(seed, positions, rows, variant, dtype, rounded):
    case = make_case(seed, positions, rows, dtype, **variant)
    dense, case.spec = case.run(attention), replace(case.spec, paged=True, rounded=rounded)
    by_torch, found = (case.run(module, DEVICE, unused=torch.nan) for module in (attention, launches))
    one_step = max(0.04, TOLERANCES[dtype])  # of an int8 code. A last bit can tip a value over
    for ours, theirs in zip(found, by_torch, strict=True):
        torch.testing.assert_close(ours, theirs, atol=one_step if rounded else TOLERANCES[ours.dtype], rtol=0)
        assert (ours - theirs).float().abs().mean() < TOLERANCES[ours.dtype]
    torch.testing.assert_close(by_torch[2], dense[2], atol=0.08 if rounded else TOLERANCES[dtype], rtol=0)


@settings(max_examples=examples(20))
@given(
    st.integers(0, 999),
    st.sampled_from([(1, 4, 1), (16, 6, 3), (40, 16, 10)]),
    st.sampled_from(list(TOLERANCES)),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_choosing_and_mixing_experts(seed, sizes, dtype, switches):
    (rows, experts, count), (are_scores, has_shared, has_total) = sizes, switches
    rng = torch.Generator().manual_seed(seed)
    scores, results = torch.randn(rows, experts, generator=rng), torch.randn(rows, count, 300, generator=rng)
    scores, results, gate = scores.to(DEVICE), results.to(DEVICE, dtype) / 4, results[:1, 0].to(DEVICE) / 8
    (fused, best), (plain, expected) = (mixing.choose(scores, count, is_fused) for is_fused in (True, False))
    assert torch.equal(fused.chosen, plain.chosen) and torch.equal(best, expected)
    assert torch.equal(fused.lists[1], counts := plain.lists[1])
    assert all(torch.equal(a[:n], b[:n]) for a, b, n in zip(fused.lists[0], plain.lists[0], counts, strict=True))
    addends = mixing.Addends(
        results[:, 0] if has_shared else None, results[:, -1], gate, results[:, -1] if has_total else None
    )
    found, expected = (mixing.mix(results, best, are_scores, addends, is_fused) for is_fused in (True, False))
    torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=0)


def test_ties_and_nans_among_the_scores_still_choose_different_experts():
    choices, best = mixing.choose(torch.tensor([[1.0] * 5, [0, torch.nan, 2, torch.nan, 1]], device=DEVICE), 3, True)
    assert choices.chosen.tolist() == [[0, 1, 2], [1, 3, 2]] and best[1, 0].isnan()


@settings(max_examples=examples(30))
@given(
    st.integers(0, 999),
    st.sampled_from([0, 1, 31, 64, 100, 290]),
    st.sampled_from([33, 50, 64]),
    st.sampled_from([{}, {"norm": False, "group": 1}, {"size": 128, "turned": 32}, {"size": 256, "group": 6}]),
    st.sampled_from([torch.float16, torch.bfloat16]),
    st.booleans(),
    st.booleans(),
)
def test_a_chunk_through_torchs_own_kernels_in_pieces(seed, position, rows, variant, dtype, rounded, sinks):
    case = make_case(seed, [position], rows, dtype, **variant)
    case.spec, case.layout.committed = replace(case.spec, paged=True, rounded=rounded, sinks=sinks), position
    case.queries.sinks = torch.linspace(-2, 5, case.queries.heads.shape[2]) if sinks else None
    expected = case.run(attention)[2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launches, "kv_inject", None)  # our kernel must not stand in
        for name, value in {"PIECE_ROWS": 64, "FEWEST_QUERIES": 33, "TURN_PROMPT_ROWS": 64}.items():
            patch.setattr(library, name, value)
        for candidate in library.candidates(case.spec, 128, dtype) or [library.FLASH]:
            found = case.run(SimpleNamespace(kv_inject=kv_inject_by(candidate)), DEVICE, unused=torch.nan)[2]
            torch.testing.assert_close(found, expected, atol=max(0.04 * rounded, TOLERANCES[dtype]), rtol=0)
            assert (found - expected).float().abs().mean() < TOLERANCES[dtype] / 8


@pytest.mark.parametrize("size", [8, 256])
def test_the_rotation_is_hadamards(size):
    expected = torch.from_numpy(pytest.importorskip("scipy.linalg").hadamard(size)).float() / size**0.5
    torch.testing.assert_close(pages.spread(torch.eye(size)), expected)


def test_attention_with_sinks():
    case = make_case(0, [0, 40], 5, window=8, ring=True)
    case.spec, case.queries.sinks = replace(case.spec, sinks=True), torch.tensor([-30.0, 0, 2, 9])
    found, plain = (
        case.run(launches, DEVICE, unused=torch.nan),
        make_case(0, [0, 40], 5, window=8, ring=True).run(launches, DEVICE),
    )
    assert_equals_torch(case, found)
    assert (
        torch.allclose(found[2][:, :, 0], plain[2][:, :, 0]) and found[2][:, :, 3].norm() < plain[2][:, :, 3].norm() / 9
    )


def test_attention_over_many_splits(monkeypatch):
    monkeypatch.setattr(launches, "SHORTEST_SPLIT", 16)
    monkeypatch.setattr("dflash_trt.ops.launch.multiprocessors", lambda device: 24)
    case = make_case(0, [300, 20], 4, window=200)  # so that some splits are empty, and some see nothing
    assert_equals_torch(case, case.run(launches, DEVICE, unused=torch.nan))


def test_a_nan_that_is_seen_is_passed_on():
    case = make_case(0, [20, 20], 4)
    case.caches[0][0, :, 3] = torch.nan
    attended = case.run(launches, DEVICE)[2]
    assert attended[0].isnan().all() and attended[1].isfinite().all()


def test_nothing_is_written_past_a_slots_end_and_arguments_are_checked():
    case = make_case(0, [4, 4], 8)
    case.first_row[0] = case.layout.position[0] = case.caches[0].shape[2] - 1
    assert torch.equal(case.run(launches, DEVICE)[1][1, :, :4], case.caches[1][1, :, :4])
    case.values = case.values.half()
    with pytest.raises(ValueError, match="does not suit"):
        case.run(launches, DEVICE)


def random_matrix(kind, outputs, inputs, groups, has_zeros=False):
    """A packed matrix with every code in it, and its weights by ml_dtypes' reading of those codes."""
    torch.manual_seed(0)
    codes = torch.randint(16 if "4" in kind else 256, (outputs, inputs), dtype=torch.uint8)
    own_type = {"int4": ml_dtypes.int4, "int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn, "fp4": ml_dtypes.float4_e2m1fn}
    codes[torch.from_numpy(np.isnan(codes.numpy().view(own_type[kind]).astype(np.float32)))] = 0
    values = torch.from_numpy(codes.numpy().view(own_type[kind]).astype(np.float32))
    scale = (torch.rand(outputs, groups) / values.max() / 4).half()
    zero = torch.randint(-8, 8, (outputs, groups)).half() if has_zeros else None
    by_input = [
        part.float().repeat_interleave(inputs // groups, 1) for part in (scale, zero if has_zeros else 0 * scale)
    ]
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return Packed(kind, pairs if "4" in kind else codes, scale, zero), (values - by_input[1]) * by_input[0]


@pytest.mark.parametrize("rows", [1, 20, 40, 260])
@pytest.mark.parametrize(
    ("kind", "inputs", "groups", "has_zeros"),
    [
        ("int8", 200, 1, False),
        ("int8", 256, 2, True),
        ("int4", 192, 3, False),
        ("int4", 96, 6, True),
        ("int4", 1664, 26, True),  # whose inputs are split unevenly
        ("fp8", 64, 1, False),
        ("fp8", 256, 2, False),
        ("fp4", 96, 6, False),
    ],
)
def test_quantized_gemms(kind, inputs, groups, has_zeros, rows):
    matrix, weights = random_matrix(kind, 70, inputs, groups, has_zeros)
    torch.testing.assert_close(matrix.expanded(), weights, atol=0, rtol=0)
    x = torch.randn(1, rows, inputs).half()
    for candidate in (TORCH, TRITON):
        found = quantized_gemm(x.to(DEVICE), matrix.map(lambda part: part.to(DEVICE)), candidate)
        torch.testing.assert_close(found.float().cpu(), x.float() @ weights.T, atol=0.01, rtol=0.01)
    if rows == 20:
        added = gemm(x.to(DEVICE), matrix.map(lambda part: part.to(DEVICE)), found)
        torch.testing.assert_close(added, 2 * found, atol=0.02, rtol=0.01)


@pytest.mark.parametrize(("rows", "per_row"), [(1, 1), (11, 2), (75, 1)])
@pytest.mark.parametrize("kind", ["plain", "int8", "int4", "fp4"])
def test_grouped_gemms(kind, rows, per_row, monkeypatch):
    """One expert is never chosen, and holds NaN. Another takes most rows, which fill several tiles."""
    matrix, weights = random_matrix(kind.replace("plain", "int8"), 4 * 70, 96, 3 if "4" in kind else 1, kind == "int4")
    matrix.scale[70:140] = weights[70:140] = torch.nan
    stack = weights.half().to(DEVICE) if kind == "plain" else matrix.map(lambda part: part.to(DEVICE))
    x, chosen = torch.randn(rows, per_row, 96).half(), torch.tensor([0, 2, 2, 2, 3])[torch.randint(5, (rows, 2))]
    expected = torch.einsum("nki,nkoi->nko", x.float().expand(-1, 2, -1), weights.view(4, 70, 96)[chosen])
    for candidate, reads_choices in ((TRITON, True), (TORCH, True), (TORCH, False)):
        monkeypatch.setattr(routed, "reads_choices", lambda _, answer=reads_choices: answer)
        found = routed.grouped_gemm(x.to(DEVICE), Choices(chosen.to(DEVICE), 4), stack, candidate)
        torch.testing.assert_close(found.float().cpu(), expected, atol=0.01, rtol=0.01)


@given(drafts(), st.data())
@settings(max_examples=examples(25))
def test_fused_trees(case, data):
    candidates, rows = case
    candidates = trees.Candidates(candidates.tokens.to(DEVICE), candidates.scores.to(DEVICE))
    anchor, longest = torch.tensor([98, 99], device=DEVICE), min(rows, candidates.tokens.shape[1] + 1)
    fused, plain = (trees.best_tree(anchor, candidates, rows, way) for way in (True, False))
    assert all(map(torch.equal, vars(fused).values(), vars(plain).values()))
    followed = plain.ancestors[0, data.draw(st.integers(0, rows - 1))]
    path = torch.cat([plain.tokens[0, followed], anchor.new_full((rows,), 77)])
    found, wanted = (trees.accept_tree(plain, path[plain.depth + 1], longest, way) for way in (True, False))
    assert torch.equal(found.count, wanted.count) and torch.equal(found.rows, wanted.rows)


@settings(max_examples=examples(25))
@given(
    st.sampled_from([101, 272, 4160, 8256]),
    st.integers(0, 2**64 - 1),
    st.sampled_from(
        [{}, {"top_k": 1}, {"top_k": 7}, {"top_p": 0.0}, {"top_p": 0.8}, {"top_k": 30, "top_p": 0.9, "min_p": 0.02}]
    ),
    st.sampled_from(
        [{}, {"presence_penalty": 1.5, "frequency_penalty": 0.4}, {"repetition_penalty": 1.5, "min_tokens": 3}]
    ),
    st.booleans(),
)
def test_fused_sampling_gives_each_seeds_tokens(vocab_size, seed, filters, penalties, with_ties):
    logits = 3 * torch.randn(2, 5, vocab_size, generator=torch.Generator().manual_seed(seed % 99))
    logits, slots = (
        (logits.round() if with_ties else logits).to(DEVICE),
        Slots.empty(2, vocab_size, torch.device(DEVICE)),
    )
    likely = logits.argmax(-1)
    for slot, temperature in enumerate((0.9, 0)):
        slots.configure(
            slot,
            Options(temperature=temperature, **filters, **penalties),
            seed,
            likely[slot, :2].tolist(),
            likely[slot, 2:4].tolist(),
        )
    chain = trees.chain_of(likely.roll(-1, 1))
    fused, plain = (sampling.choose(logits, chain, slots, sampling.EVERYTHING, way) for way in (True, False))
    assert torch.equal(fused[0], plain[0])
    torch.testing.assert_close(fused[1], plain[1])


@pytest.mark.skipif(DEVICE == "cuda", reason="there the other tests of a device go through the kernels")
class TestAutotuning:
    def test_a_pair_gives_its_recorded_rounds_through_the_kernels(self, monkeypatch):
        row, seeded = recorded("window")[0], {"temperature": 0.8, "top_p": 0.9, "seed": 1, "limit": 5}
        tree = Plan(6, branching=True)
        expected = Driver(torch_models(REFERENCE / "window"), tree).answer(row["prompt_ids"], **seeded)
        cuda.enable_kernels(monkeypatch)
        models, count = torch_models(REFERENCE / "window"), 1 + sum(row["rounds"][:6])
        result = Driver(models).answer(row["prompt_ids"], limit=count)
        assert (result.token_ids, result.rounds) == (row["token_ids"][:count], row["rounds"][:6])
        assert same_answer(Driver(models, tree).answer(row["prompt_ids"], **seeded), expected)
        assert [verdict.candidate for verdict in models.backend.kernel_choices.values()] == [TRITON] * 8
        assert not models.backend.runner.reads_span

    @pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
    @pytest.mark.exhaustive(but=["qwen3_5_moe"])
    def test_a_hybrid_gives_its_recorded_rounds_through_the_kernels(self, monkeypatch, name):
        cuda.enable_kernels(monkeypatch, only=(DeltaProblem, CommitProblem, ExpertsProblem))
        models, row = torch_models(REFERENCE / name), recorded(name)[0]
        result = Driver(models).answer(row["prompt_ids"], limit=(count := 1 + sum(row["rounds"][:3])))
        assert (result.token_ids, result.rounds) == (row["token_ids"][:count], row["rounds"][:3])
        tried = [
            verdict.candidate for verdict in models.backend.kernel_choices.values() if verdict.reason != "left out"
        ]
        assert set(tried) == {TRITON} and len(tried) >= 2 + (name == "qwen3_5_moe")

    @pytest.mark.parametrize(
        ("fault", "reason"), [("slow", "0.50 times"), ("wrong", "other results"), ("broken", "C compiler")]
    )
    @pytest.mark.exhaustive(but=["wrong-other results"])
    def test_a_kernel_that_fails_is_not_used(self, monkeypatch, fault, reason):
        def no_compiler(*_):
            raise RuntimeError("Failed to find C compiler")

        cuda.enable_kernels(monkeypatch, faster=fault != "slow")
        real = launches.kv_inject
        faults = {"wrong": lambda *arguments: real(*arguments) * 1.1, "broken": no_compiler}
        monkeypatch.setattr(launches, "kv_inject", faults.get(fault, real))
        models, row = torch_models(REFERENCE / "qwen3"), recorded("qwen3")[0]
        monkeypatch.setattr(Kernel, "run", None)
        attention = models.backend.modules["target"].layers[0].self_attn
        assert reason in models.backend.kernel_choices[attention.problem].reason and models.backend.runner.reads_span
        assert Driver(models).answer(row["prompt_ids"], limit=9).token_ids == row["token_ids"][:9]

    @pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
    def test_quantised_weights_stay_packed_on_torch(self, exported, monkeypatch, kind):
        bundle, prompt = Bundle.open(exported(quantize=kind)), recorded("qwen3")[0]["prompt_ids"]
        expanded = Driver(models_of(bundle, "torch")).answer(prompt)
        monkeypatch.setattr(pytorch, "MOST_EXPANDED_BYTES", 0)
        models = models_of(bundle, "torch")
        target = models.backend.modules["target"]
        packed = [
            tensor for matrix in matrices(target).values() for tensor in (matrix.packed.codes, matrix.packed.scale)
        ]
        held = sum(tensor.nbytes for tensor in (*target.parameters(), *packed))
        assert held <= bundle.manifest.files["target.weights"].size
        assert same_answer(Driver(models).answer(prompt), expanded)
        cuda.enable_kernels(monkeypatch)
        assert (
            verdict := choose_kernel(target.layers[0].mlp.down_proj.problem, torch.float32, torch.device("cpu"))
        ).candidate == TRITON, verdict


@pytest.mark.parametrize("rounded", [False, True])
def test_sparse_attention_reads_no_row_that_is_not_chosen(rounded):
    spec, random, rows = AttentionSpec(0, 0.2, paged=True, rounded=rounded, chosen=5), Random(torch.device(DEVICE)), 2
    shape = (4, 1, 32, pages.row_words(32, torch.float32, rounded))
    chosen = torch.tensor([[[3, 40, -1, 100, -1], [3, 70, 40, 101, 100]]], dtype=torch.int32, device=DEVICE)
    position, span = torch.tensor([100], device=DEVICE), torch.arange(128, device=DEVICE)
    layout = sparse_layout(tree_layout(spec, position, *chain_layout(1, rows, DEVICE), span), chosen, span)
    angles, values = random.normal(1, rows, 8), random.normal(1, rows, 1, 32)
    queries, keys = (Rows(random.normal(1, rows, heads, 32), angles.cos(), angles.sin(), None) for heads in (2, 1))
    stored = random.normal(*shape).view(torch.int32)

    def attended(others):
        pool = torch.full(shape, others, device=DEVICE).view(torch.int32)
        for row in (3, 40, 70):
            pool[row // 32, :, row % 32] = stored[row // 32, :, row % 32]
        table = torch.arange(4, dtype=torch.int32, device=DEVICE)[None]
        return launches.kv_inject(spec, [pool, pool.clone(), table], keys, values, position, queries, layout)

    assert torch.equal(attended(torch.nan), attended(0.0))
