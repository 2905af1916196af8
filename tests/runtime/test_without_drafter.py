"""A bundle that has only a target."""

import json
import re

import pytest

from dflash_trt import DFlashError, Options, build_engines, export_bundle, load
from tests.support.pairs import REFERENCE, recorded
from tests.support.stand_ins import tensorrt

TARGET, ROW = REFERENCE / "qwen3" / "target", recorded("qwen3")[0]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return export_bundle(TARGET, None, tmp_path_factory.mktemp("alone") / "b", dtype="float32")


def test_every_command_takes_it(alone, run):
    flags = ("--max-new-tokens", 48, "--json")
    assert json.loads(run("generate", alone, ROW["prompt"], *flags).stdout)["token_ids"] == ROW["token_ids"]
    assert "No fault found" in run("verify", alone).stdout
    assert json.loads(run("inspect", alone, "--json").stdout)["drafter"] == {}
    report = run("bench", alone, "--prompts", TARGET.with_name("expected.jsonl"), *flags[:2]).stdout
    assert re.search(r"Drafter +none", report)


def test_a_build_takes_the_first_attention_that_works(own_bundle, monkeypatch, run):
    """The bundle replaces one that had a drafter, of which nothing may stay."""
    folder = own_bundle()
    run("export", "--model", TARGET, "--output", folder)
    assert not list(folder.glob("draft*"))
    tensorrt.install(monkeypatch)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    build_engines(folder, max_model_len=128, max_num_seqs=1)
    with load(folder, backend="tensorrt", speculation="off") as engine:
        assert engine.generate(ROW["prompt"], Options(max_new_tokens=48)).token_ids == ROW["token_ids"]


def test_the_drafters_flags_are_refused(tmp_path):
    with pytest.raises(DFlashError, match="go with --draft"):
        export_bundle(TARGET, None, tmp_path / "b", block_size=4)
