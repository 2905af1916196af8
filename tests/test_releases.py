"""The two promises: programs written for a release keep working, and what it stored still opens."""

import json

import pytest

from dflash_trt import Options, export_bundle, load
from tests.interface import whole_interface
from tests.pairs import REFERENCE, ROOT
from tests.stand_ins import tensorrt

RELEASE = ROOT / "tests" / "data" / "releases" / "0.1.0"
RESULTS = [json.loads(line) for line in (RELEASE / "results.jsonl").read_text().splitlines()]


def broken(released, today, path=""):
    """Everything in `released` that is missing or different `today`. Additions break nothing."""
    if isinstance(released, dict) and isinstance(today, dict):
        return [fault for key in released for fault in broken(released[key], today.get(key, ...), f"{path}/{key}")]
    if isinstance(released, list) and isinstance(today, list):
        return [f"{path} lacks {item}" for item in released if item not in today]
    is_optional_now = path.endswith("/required") and today is False
    return [] if released == today or is_optional_now else [f"{path} was {released!r} and is {today!r}"]


def test_the_interface_is_kept(exported):
    assert broken(json.loads((RELEASE / "interface.json").read_text()), whole_interface(exported())) == []


def test_a_lost_key_or_a_changed_default_counts_as_broken():
    released = {"flag": {"default": "8"}, "keys": ["a", "b"]}
    assert broken(released, {"flag": {"default": "8"}, "keys": ["c", "b", "a"], "new": 1}) == []
    assert len(broken(released, {"flag": {"default": "4"}, "keys": ["a"]})) == 2
    assert len(broken(released, {})) == 2


def check_results(bundle, stored, backend, tokens=32, count=6):
    runs = [run for run in RESULTS if run["stored"] == stored]
    assert len(runs) == 6
    for run in runs[:count]:
        with load(bundle, backend=backend, speculation=run["speculation"], verify_rows=run["verify_rows"]) as engine:
            result = engine.generate(run["prompt"], Options(max_new_tokens=tokens, **run["options"]))
        assert result.token_ids == run["token_ids"][:tokens]
        assert result.rounds[:-1] == run["rounds"][: len(result.rounds) - 1]


@pytest.mark.parametrize(("name", "backend"), [("window", "torch"), ("window", "onnxruntime"), ("dflash2", "torch")])
def test_stored_bundles_give_their_results(name, backend):
    check_results(RELEASE / name, name, backend)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("name", ["window", "dflash2", "llama"])
def test_stored_bundles_verify(run, name, backend):
    assert "No fault found" in run("verify", RELEASE / name, "--backend", backend).stdout


def test_stored_engines_give_their_results(monkeypatch, run):
    tensorrt.install(monkeypatch)
    check_results(RELEASE / "window", "window", "tensorrt")
    assert "No fault found with tensorrt" in run("verify", RELEASE / "window").stdout


def test_stored_engines_with_the_plugin_give_their_results(monkeypatch):
    tensorrt.install(monkeypatch)
    check_results(RELEASE / "dflash2", "dflash2", "tensorrt", tokens=15, count=1)  # the interpreter is slow


def test_the_stored_drafter_gives_its_results(tmp_path):
    bundle = export_bundle(REFERENCE / "qwen3" / "target", RELEASE / "drafter", tmp_path / "bundle", dtype="float32")
    check_results(bundle, "drafter", "onnxruntime")
