import heapq

import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_trt.ops.tree import trees
from tests.support.strategies import drafts


def best_first(tokens, scores, rows):
    """Paths by a plain search. Among equal scores: the shallower, the better parent, the earlier candidate."""
    frontier, paths = [(0.0, 0, 0, 0, ())], []
    while len(paths) < rows:
        cost, depth, _, pick, path = heapq.heappop(frontier)
        paths.append(path)
        if depth < len(tokens):
            for candidate, score in enumerate(scores[depth][pick % len(scores[depth])]):
                heapq.heappush(
                    frontier, (cost - score, depth + 1, len(paths), candidate, (*path, tokens[depth][candidate]))
                )
    return paths


def paths_of(tree, slot):
    return [tuple(tree.tokens[slot, mask][1:].tolist()) for mask in tree.ancestors[slot]]


@given(drafts())
def test_a_tree_is_the_best_first_one(case):
    candidates, rows = case
    tree, by_beams = (
        build(torch.tensor([98, 99]), candidates, rows) for build in (trees.best_tree, trees.tree_by_beams)
    )
    assert all(map(torch.equal, vars(tree).values(), vars(by_beams).values()))
    for slot in range(2):
        paths = paths_of(tree, slot)
        assert paths == best_first(candidates.tokens[slot].tolist(), candidates.scores[slot].tolist(), rows)
        assert tree.depth[slot].tolist() == list(map(len, paths))
        assert [paths[parent] for parent in tree.parents[slot]] == [path[:-1] for path in paths]


@given(drafts(), st.data())
def test_the_longest_path_that_the_target_follows_is_accepted(case, data):
    candidates, rows = case
    tree, depth = trees.best_tree(torch.tensor([98, 99]), candidates, rows), candidates.tokens.shape[1]
    paths = paths_of(tree, 0)
    wanted = data.draw(st.sampled_from(paths))
    # Rows off the path choose their own children, which must not count.
    children = {path[:-1]: path[-1] for path in paths[1:]}
    chosen = [(*wanted, 77)[len(path)] if path == wanted[: len(path)] else children.get(path, 77) for path in paths]
    path = trees.accept_tree(tree, torch.tensor([chosen, chosen]), min(rows, depth + 1))
    assert [paths[row] for row in path.rows[0, : path.count[0]]] == [wanted[:size] for size in range(len(wanted) + 1)]
