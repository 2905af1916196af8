"""`inspect` answers from the configs alone whether a pair fits a card."""

import json
import re

import pytest
import tomllib

from dflash_trt.bench.sizes import QWEN_27B
from tests.support.pairs import HYBRID, REFERENCE, ROOT, edit_json
from tests.support.rehearsal import QWEN_397B, write_configs


@pytest.fixture
def inspect(run, tmp_path):
    """At the sizes of Qwen3.5-27B and Qwen3.8-27B-DFlash2, with no weights."""
    target, drafter = tmp_path / "target.json", tmp_path / "drafter.json"
    target.write_text((REFERENCE / HYBRID / "target" / "config.json").read_text())
    drafter.write_text((REFERENCE / "dflash2" / "drafter" / "config.json").read_text())
    both = {"vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408, "max_position_embeddings": 262144}
    text = {"num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "layer_types": ...}
    edit_json(target, text_config=both | text | {"linear_key_head_dim": 128, "linear_value_head_dim": 128})
    own = {"num_hidden_layers": 5, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    own |= {"layer_types": ["sliding_attention"] * 5, "use_sliding_window": True, "sliding_window": 2048}
    notes = {"target_layer_ids": [5, 19, 33, 47, 61], "selector_rank": 256}
    edit_json(drafter, **both, **own, num_target_layers=64, dflash_config=notes)

    def summary(*flags, alone=False):
        pair = [target] if alone else [target, "--draft", drafter]
        return json.loads(run("inspect", *pair, "--json", "--max-model-len", 32768, *flags).stdout)

    return summary


def test_a_27b_hybrid_at_4_bits_fits_24_gb_with_32768_tokens(inspect):
    summary = inspect("--quantize", "int4", "--gpu-memory", 24)
    assert 17e9 < summary["memory"]["total_bytes"] < 23e9
    assert summary["fit"]["fits"] and summary["fit"]["would_fit_with"] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("engines/*b.toml")), ids=lambda path: path.stem)
def test_presets_state_what_they_need(run, tmp_path, path):
    text, pair = path.read_text(), write_configs(QWEN_397B if "397b" in path.name else QWEN_27B, tmp_path)
    flags = [f"--{flag}={value}" for flag, value in tomllib.loads(text)["build"].items()]
    kind, *stated = re.search(r"in (\w+): (.*) GB to run, and (.*) GB of host", text).groups()
    memory = json.loads(run("inspect", *pair, "--json", "--quantize", kind, "--gpu-memory", 80, *flags).stdout)[
        "memory"
    ]
    found = [memory["total_bytes"] / 1e9, memory["host_memory_to_build_bytes"] / 1e9]
    assert found == pytest.approx(list(map(float, stated)), rel=0.015)


def test_a_slot_and_the_weights_have_their_known_sizes(inspect):
    memory = inspect(alone=True)["memory"]
    matrices, tails, cache = 144 << 20, 48 * 3 * 10240 * 4, (64 << 10) * (32768 + 3 * 256)  # with three spare pages
    assert memory["each_slot_bytes"] == pytest.approx(matrices + tails + cache, rel=1e-5)
    assert memory["weights_bytes"] + memory["embedding_on_the_host_bytes"] == pytest.approx(2 * 26.9e9, rel=0.005)


def test_the_longest_context_is_the_last_that_fits(inspect):
    flags = ("--quantize", "int4", "--gpu-memory", 24)
    longest = inspect(*flags)["fit"]["longest_context"]
    assert [inspect(*flags, "--max-model-len", longest + more)["fit"]["fits"] for more in (0, 1)] == [True, False]


@pytest.mark.parametrize(("memory", "slots"), [(8, 1), (21, 4), (24, 1), (24, 8), (48, 8), (64, 8)])
@pytest.mark.exhaustive(but=["21-4", "24-8"])
def test_whatever_is_suggested_fits(inspect, memory, slots):
    flags = ("--gpu-memory", memory, "--max-num-seqs", slots)
    fit = inspect(*flags)["fit"]
    assert not fit["fits"] and fit["would_fit_with"]
    for remedy in fit["would_fit_with"]:
        assert inspect(*flags, *remedy.split())["fit"]["fits"], remedy


def test_a_model_that_fits_only_alone_is_told_so(inspect):
    flags = ("--quantize", "int4", "--gpu-memory", 16)
    alone = inspect(*flags)["fit"]["would_fit_with"][0]
    assert alone.startswith("--draft none") and inspect(*flags, *alone.split())["fit"]["fits"]


def test_a_bundle_and_a_wrong_pair(run, exported):
    assert "longest context" in run("inspect", exported(), "--gpu-memory", 1).stdout
    drafter = REFERENCE / "qwen3" / "drafter"
    assert "Leave out --draft" in run("inspect", exported(), "--draft", drafter, status=1).stderr
    assert "swapped" in run("inspect", drafter, "--draft", drafter, status=1).stderr
