"""The two promises: programs written for a release keep working, and what it stored still opens."""

import json

import pytest

from dflash_trt import Options, export_bundle, load
from dflash_trt.engines import embedded_plugin
from dflash_trt.startup.bundle_cache import CachedBundle, Variant
from tests.support.interface import whole_interface
from tests.support.pairs import REFERENCE, ROOT
from tests.support.stand_ins import tensorrt

RELEASES = ROOT / "tests" / "data" / "releases"
FIRST, SECOND, THIRD = (RELEASES / version for version in ("0.1.0", "0.2.0", "0.3.0"))
# A bundle is now sampled as its checkpoint says. The changelog gives the upgrade step.
ANNOUNCED = {f"/commands/{name}/--generation-config/default was 'None' and is \"'auto'\"" for name in ("serve", "chat")}


def broken(released, today, path=""):
    """Everything in `released` that is missing or different `today`. Additions break nothing."""
    if isinstance(released, dict) and isinstance(today, dict):
        return [fault for key in released for fault in broken(released[key], today.get(key, ...), f"{path}/{key}")]
    if isinstance(released, list) and isinstance(today, list):
        return [f"{path} lacks {item}" for item in released if item not in today]
    is_optional_now = path.endswith("/required") and today is False
    may_be_repeated_now = path.endswith("/multiple") and today is True
    is_kept = released == today or is_optional_now or may_be_repeated_now
    return [] if is_kept else [f"{path} was {released!r} and is {today!r}"]


def test_what_the_last_releases_manual_shows_is_kept(exported):
    assert set(broken(json.loads((THIRD / "interface.json").read_text()), whole_interface(exported()))) == ANNOUNCED


def test_a_lost_key_or_a_changed_default_counts_as_broken():
    released = {"flag": {"default": "8"}, "keys": ["a", "b"]}
    assert broken(released, {"flag": {"default": "8"}, "keys": ["c", "b", "a"], "new": 1}) == []
    assert len(broken(released, {"flag": {"default": "4"}, "keys": ["a"]})) == 2
    assert len(broken(released, {})) == 2
    assert broken({"multiple": False}, {"multiple": True}) == [] != broken({"multiple": True}, {"multiple": False})


def check_results(stored, backend, bundle=None, tokens=32, count=6, **flags):
    results = map(json.loads, (stored.parent / "results.jsonl").read_text().splitlines())
    runs = [run for run in results if run["stored"] == stored.name]
    assert len(runs) == 6
    for run in runs[:count]:
        plan = {"speculation": run["speculation"], "verify_rows": run["verify_rows"]}
        with load(bundle or stored, backend=backend, **plan, **flags) as engine:
            result = engine.generate(run["prompt"], Options(max_new_tokens=tokens, **run["options"]))
        assert result.token_ids == run["token_ids"][:tokens]
        assert result.rounds[:-1] == run["rounds"][: len(result.rounds) - 1]


BUNDLES = ["0.1.0/window", "0.1.0/dflash2", "0.1.0/llama", "0.2.0/qwen3_5", "0.2.0/qwen3_5-w4a16", "0.2.0/gpt_oss"]
BUNDLES += ["0.3.0/qwen3_5", "0.3.0/qwen3_5_moe", "0.3.0/dspark"]


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("0.1.0/window", "torch"),
        ("0.1.0/window", "onnxruntime"),
        ("0.1.0/dflash2", "torch"),
        *((name, backend) for name in BUNDLES[3:] for backend in ("torch", "onnxruntime")),
    ],
)
def test_stored_bundles_give_their_results(name, backend):
    check_results(RELEASES / name, backend)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("name", BUNDLES)
def test_stored_bundles_verify(run, name, backend):
    assert "No fault found" in run("verify", RELEASES / name, "--backend", backend).stdout


@pytest.fixture
def stand_in(monkeypatch):
    """Its engines hold no kernels, so it asks for them as they run, through what a build would have registered."""
    tensorrt.install(monkeypatch)
    embedded_plugin.register(tensorrt.MODULE)


@pytest.mark.parametrize("name", ["0.1.0/window", "0.2.0/qwen3_5", "0.3.0/dspark"])
def test_stored_engines_give_their_results(stand_in, run, name):
    check_results(RELEASES / name, "tensorrt")
    assert "No fault found with tensorrt" in run("verify", RELEASES / name).stdout


@pytest.mark.parametrize(("name", "tokens"), [("0.1.0/dflash2", 15), ("0.2.0/gpt_oss", 5)])
def test_stored_engines_with_the_plugin_give_their_results(stand_in, name, tokens):
    check_results(RELEASES / name, "tensorrt", tokens=tokens, count=1)  # the interpreter is slow


@pytest.mark.parametrize(("backend", "tokens", "count"), [("torch", 32, 6), ("tensorrt", 12, 1)])
def test_a_stored_hybrid_gives_its_results_with_an_int8_cache(request, backend, tokens, count):
    if backend == "tensorrt":
        request.getfixturevalue("stand_in")
    stored = THIRD / "qwen3_5 with an int8 cache"
    check_results(stored, backend, THIRD / "qwen3_5", tokens, count, kv_cache_dtype="int8")


@pytest.mark.parametrize("release", [FIRST, SECOND, THIRD], ids=lambda path: path.name)
def test_stored_drafters_give_their_results(tmp_path, release):
    bundle = export_bundle(REFERENCE / "qwen3" / "target", release / "drafter", tmp_path / "bundle", dtype="float32")
    check_results(release / "drafter", "onnxruntime", bundle)


@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda path: path.name)
def test_a_model_that_was_run_by_name_is_found_in_the_cache(release):
    for folder, (model, draft, quantize, dtype, *revision) in json.loads((release / "cache.json").read_text()).items():
        assert CachedBundle.of(model, Variant(draft, quantize, *revision), dtype).folder.name == folder
