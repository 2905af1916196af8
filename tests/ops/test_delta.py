"""The delta rule in torch and in kernels, against the recurrence itself, token by token in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt.ops.delta import commit, delta, launches
from dflash_trt.ops.delta.spec import Ancestry, DeltaSpec, DeltaWeights
from dflash_trt.ops.tree.layout import Path, chain_layout
from tests.support.effort import examples

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPECS = st.sampled_from([DeltaSpec(1, 8, 2, 4, 3), DeltaSpec(2, 16, 2, 40, 2)])
WAYS = pytest.mark.parametrize(
    ("step", "commit"),
    [(delta.delta_step, commit.commit), (launches.delta_step, launches.commit)],
    ids=["torch", "kernels"],
)


def one_token(spec, weights, inputs, gates, ssm_state, conv_state):
    """Gives the output and the new state."""
    recent = torch.cat([conv_state, inputs[None]])
    query, key, value = F.silu((recent.double() * weights.filters).sum(0)).split(spec.channel_parts)
    query, key = (
        (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(spec.value_heads // spec.key_heads, 0)
        for x in (query.view(spec.key_heads, -1), key.view(spec.key_heads, -1))
    )
    for_decay, for_strength = gates.double().chunk(2)
    ssm_state = ssm_state * (-weights.log_rate.exp() * F.softplus(for_decay + weights.rate_bias)).exp()[:, None, None]
    error = value.view(spec.value_heads, -1) - torch.einsum("hk,hkv->hv", key, ssm_state)
    ssm_state = ssm_state + torch.einsum("h,hk,hv->hkv", for_strength.sigmoid(), key, error)
    return torch.einsum("hk,hkv->hv", query / spec.key_size**0.5, ssm_state).flatten(), (ssm_state, recent[1:])


class Layer:
    """Two slots. Keys that repeat, as in a run of one token, are what breaks the shortcuts for the inverse."""

    def __init__(self, rng, spec, rows, keys_repeat):
        torch.manual_seed(rng.randrange(1 << 30))
        self.spec, heads = spec, spec.value_heads
        self.weights = DeltaWeights(torch.randn(spec.tail_rows + 1, spec.channels), *torch.randn(2, heads) - 2)
        self.inputs = torch.randn(spec.channels) + torch.randn(2, rows, spec.channels) * (0.01 if keys_repeat else 1)
        self.gates = torch.randn(2, rows, 2 * heads) + torch.tensor([0, 3]).repeat_interleave(heads)
        self.gates[0, rng.randrange(rows), :heads] = rng.choice([0, 1e5])  # which wipes the SSM state
        self.start = (
            torch.randn(2, heads, spec.key_size, spec.value_size),
            torch.randn(2, spec.tail_rows, spec.channels),
        )
        self.state = [part.clone().to(DEVICE) for part in self.start]

    def recurrence(self, slot, parents):
        """Each row's output, and the state after it. The state before all of them is last."""
        outputs, states = [], {-1: [part[slot] for part in self.start]}
        for row, parent in enumerate(parents):
            own = self.inputs[slot, row], self.gates[slot, row]
            output, states[row] = one_token(self.spec, self.weights, *own, *states[parent])
            outputs.append(output.float())
        return outputs, states

    def step(self, step, depth, ancestors):
        weights = DeltaWeights(*(part.to(DEVICE) for part in vars(self.weights).values()))
        ancestry = Ancestry(depth.to(DEVICE), ancestors.to(DEVICE))
        return step(self.spec, weights, self.inputs.to(DEVICE), self.gates.to(DEVICE), self.state, ancestry)

    def assert_state(self, slot, expected, atol=2e-4):
        torch.testing.assert_close(self.state[0][slot].cpu(), expected[0].float(), atol=atol, rtol=0)
        assert torch.equal(self.state[1][slot].cpu(), expected[1])


@WAYS
@settings(max_examples=examples(20))
@given(st.randoms(use_true_random=True), SPECS, st.sampled_from([1, 2, 5, 16, 32, 33]), st.booleans(), st.booleans())
def test_a_round_and_its_commit(step, commit, rng, spec, rows, is_chain, keys_repeat):
    layer, paths, ancestors = Layer(rng, spec, rows, keys_repeat), [], torch.zeros(2, rows, rows, dtype=torch.bool)
    is_chain = is_chain or rows > 32
    parents = [row - 1 if is_chain or not row else rng.randrange(max(0, row - 3), row) for row in range(rows)]
    for row, parent in enumerate(parents):
        paths.append([*(paths[parent] if row else []), row])
        ancestors[:, row, paths[row]] = True
    outputs, updates = layer.step(step, ancestors.sum(2) - 1, ancestors)

    path = rng.choice(paths)
    counts = [rng.randint(1, len(path)), rng.choice([0, len(path)])]  # an idle slot commits nothing
    for slot, count in enumerate(counts):
        updates[slot, [row for row in range(rows) if row not in path[:count]]] = torch.nan
    accepted = None if is_chain else torch.tensor([path, path], device=DEVICE)
    commit(
        spec,
        *(part[None] for part in layer.state),
        Path(torch.tensor(counts, device=DEVICE), len(path), accepted),
        updates,
    )
    for slot, count in enumerate(counts):
        expected, states = layer.recurrence(slot, parents)
        torch.testing.assert_close(outputs[slot].cpu(), torch.stack(expected), atol=2e-4, rtol=1e-4)
        layer.assert_state(slot, states[path[count - 1] if count else -1], atol=2e-4 if count else 0)


@WAYS
@settings(max_examples=examples(8))
@given(st.randoms(use_true_random=True), SPECS, st.sampled_from([34, 64, 65, 150]), st.booleans())
def test_a_part_of_a_prompt_carries_the_memory_itself(step, commit, rng, spec, rows, keys_repeat):
    layer, (depth, ancestors) = Layer(rng, spec, rows, keys_repeat), chain_layout(2, rows, "cpu")
    counts = torch.tensor([rng.randint(rows // 2, rows), rng.choice([0, 1, 2, rows])])
    outputs, updates = layer.step(step, torch.where(depth < counts[:, None], depth, -1), ancestors)
    assert updates.shape[1] == spec.tail_rows

    path = Path(counts.clamp(max=spec.tail_rows).to(DEVICE), spec.tail_rows)
    commit(spec, *(part[None] for part in layer.state), path, updates)
    for slot, count in enumerate(counts.tolist()):
        expected, states = layer.recurrence(slot, range(-1, count - 1))
        torch.testing.assert_close(list(outputs[slot, :count].cpu()), expected, atol=3e-4, rtol=1e-4)
        layer.assert_state(slot, states[count - 1])


def test_arbitrary_ancestors_do_not_lead_the_kernel_outside_its_rows():
    """TensorRT's builder times a plugin on such inputs. The rows that follow the step's eight hold NaN."""
    layer = Layer(random.Random(0), DeltaSpec(1, 8, 2, 4, 3), 32, keys_repeat=False)
    layer.inputs[:, 8:] = torch.nan
    weights = DeltaWeights(*(part.to(DEVICE) for part in vars(layer.weights).values()))
    ancestry = Ancestry(*chain_layout(1, 8, DEVICE))
    ancestry.bits = torch.full((1, 8), -1, dtype=torch.int32, device=DEVICE)
    inputs, gates = (rows.to(DEVICE)[:1, :8] for rows in (layer.inputs, layer.gates))
    outputs, _ = launches.delta_step(layer.spec, weights, inputs, gates, [part[:1] for part in layer.state], ancestry)
    assert outputs.isfinite().all()
