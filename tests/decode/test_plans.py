"""Every size of every plan gives the target's own tokens."""

import pytest

from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.runtime.loading import largest_tree
from tests.support.driving import Driver
from tests.support.pairs import PAIRS, REFERENCE, recorded, torch_models

SEEDED = {"temperature": 0.8, "seed": 5}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.exhaustive(but=["dflash2"])
def test_every_size_of_chain_and_tree(name):
    models, rows = torch_models(REFERENCE / name, slots=3), recorded(name)[:2]
    plain = Driver(models, PLAIN)
    expected = [row["token_ids"][:20] for row in rows]
    expected.append(plain.answer(rows[0]["prompt_ids"], limit=20, **SEEDED).token_ids)
    chains = [Plan(size) for size in range(2, plain.decoder.drafter.settings.depth + 2)]
    trees = [Plan(size, branching=True) for size in range(2, largest_tree(plain.decoder) + 1)]
    for plan in chains + trees:
        driver = Driver(models, plan)
        greedy = [driver.finish(driver.submit(row["prompt_ids"], limit=20)) for row in rows]
        seeded = driver.answer(rows[0]["prompt_ids"], limit=20, **SEEDED)
        assert [result.token_ids for result in (*greedy, seeded)] == expected, plan


@pytest.mark.parametrize("name", PAIRS)
def test_a_tree_of_two_rows_is_the_chain_of_two(name):
    models, prompt = torch_models(REFERENCE / name), recorded(name)[0]["prompt_ids"]
    tree, chain = (Driver(models, Plan(2, branching)).answer(prompt, limit=48) for branching in (True, False))
    assert tree.rounds == chain.rounds and 2 in tree.rounds
