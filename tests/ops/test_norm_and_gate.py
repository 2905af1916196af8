"""The two small kernels, against their torch functions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt.ops.gate.gate import GateSpec, gated
from dflash_trt.ops.norm import norm

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 24, 64, 1100]))


@settings(max_examples=12)
@given(SHAPES, st.sampled_from([1e-3, 1, 900]))
def test_norms_of_values_whose_squares_overflow_or_vanish(shape, size):
    torch.manual_seed(0)
    (x, added), weight = (size * torch.randn(2, *shape, device=DEVICE)).half(), torch.randn(shape[2], device=DEVICE)
    heads = torch.randn(*shape[:2], 2 * shape[2], device=DEVICE)
    gate = torch.randn(*shape[:2], 3 * shape[2], device=DEVICE).half()[:, :, shape[2] :]
    for function, inputs in ((norm.normed, [x]), (norm.sum_normed, [x, added]), (norm.normed_and_gated, [heads, gate])):
        fused, plain = (function(*inputs, weight, 1e-6, way) for way in (True, False))
        torch.testing.assert_close(fused, plain, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("spec", [*map(GateSpec, ("silu", "gelu", "sigmoid")), GateSpec("clamped", 1.7, 7)])
@settings(max_examples=5)
@given(SHAPES, st.booleans())
def test_gates_of_halves_and_of_alternating_columns(spec, shape, alternate):
    torch.manual_seed(0)
    both = 9 * torch.randn(*shape[:2], 2 * shape[2], device=DEVICE)
    parts = (both[..., 0::2], both[..., 1::2]) if alternate else both.chunk(2, dim=-1)
    torch.testing.assert_close(gated(spec, *parts, True), gated(spec, *parts, False), atol=1e-4, rtol=1e-4)
