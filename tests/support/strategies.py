import copy

import torch
from hypothesis import strategies as st

from dflash_trt.ops.tree import trees

scalars = st.sampled_from(
    [None, True, False, 0, 1, -1, 2, 3, 64, 10**30, 0.5, 1e308, float("nan"), "", "8", "../x", "yarn"]
)
json_values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "type", "role"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def mutated(draw, document):
    """The document with one value, at any depth, replaced or removed."""
    document = parent = copy.deepcopy(document)
    while True:
        key = draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and draw(st.integers(0, 4))):
            break
        parent = parent[key]
    if draw(st.integers(0, 4)):
        parent[key] = draw(json_values)
    else:
        del parent[key]
    return document


@st.composite
def drafts(draw):
    depth, k = draw(st.integers(1, 7)), draw(st.integers(1, 5))
    rng = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    # Few distinct values, zero among them, make ties between siblings and between parent and child.
    scores = (
        -torch.randint(draw(st.sampled_from([1, 3, 1000])), (2, depth, draw(st.sampled_from([1, k])), k), generator=rng)
        / 4
    )
    scores[:, 0] = scores[:, 0, :1]
    tokens = torch.rand(2, depth, 20, generator=rng).argsort()[..., :k]
    return trees.Candidates(tokens, scores), draw(st.integers(2, min(32, sum(k**level for level in range(depth + 1)))))
