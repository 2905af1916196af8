"""Damaged files, killed processes, tight memory and misused calls: each gets a message, and nothing is lost."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from dflash_trt import DFlashError, Options, export_bundle, load
from dflash_trt.base.staging import carry_over, remove_abandoned, staged_folder
from dflash_trt.bundle import hashes
from dflash_trt.bundle.manifest import Bundle
from tests.support.pairs import REFERENCE, ROOT, snapshot
from tests.support.stand_ins import tensorrt

PAIR = (REFERENCE / "qwen3" / "target", REFERENCE / "qwen3" / "drafter")
# Replaces a folder, and is killed at the given one of its calls to the file system.
KILLED = """
import os, sys
from pathlib import Path
from dflash_trt.base.staging import carry_over, staged_folder

folder, left = Path(sys.argv[1]), int(sys.argv[2])

def count(event, _):
    global left
    if event.startswith(("open", "os.", "shutil.")) and event != "os.kill" and (left := left - 1) == 0:
        os.kill(os.getpid(), 9)

sys.addaudithook(count)
with staged_folder(folder) as new:
    for name in ("a", "b"):
        (new / name).write_text("new")
    carry_over(folder, new, ours=[])
"""


def test_a_kill_at_any_moment_loses_nothing_and_the_next_run_cleans_up(tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_trt.base.staging._LOCKING_S", -1)
    (folder := tmp_path / "out").mkdir()
    outcomes = set()
    for moment in range(1, 99):
        for name in ("a", "b", "the user's"):
            (folder / name).write_text("old")
        status = subprocess.run([sys.executable, "-c", KILLED, folder, str(moment)], cwd=ROOT).returncode
        remove_abandoned(tmp_path)
        assert list(tmp_path.iterdir()) == [folder]
        outcomes.add(tuple(content for _, content in sorted(snapshot(folder).items())))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and moment > 8 and outcomes == {(b"old",) * 3, (b"new", b"new", b"old")}


def test_a_stage_in_use_is_left_alone_and_none_is_carried_over(tmp_path):
    with staged_folder(tmp_path / "old" / "engines" / "set") as busy:
        (tmp_path / "old" / ".target.1.onnx").touch()
        remove_abandoned(tmp_path / "old" / "engines")
        (tmp_path / "new").mkdir()
        carry_over(tmp_path / "old", tmp_path / "new", ours=[])
        assert busy.exists() and list((tmp_path / "new").rglob("*")) == [tmp_path / "new" / "engines"]


def test_damaged_weights_are_refused_and_sound_ones_hashed_once(own_bundle, run, monkeypatch):
    bundle, hashed, sha256 = own_bundle(), [], hashes.sha256
    monkeypatch.setattr(hashes, "REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr(hashes, "sha256", lambda path: hashed.append(path.name) or sha256(path))
    for _ in range(2):
        Bundle.open(bundle).require_intact()
    assert hashed.count("target.weights") == 1
    before = (weights := bundle / "target.weights").stat()
    with weights.open("r+b") as file:
        file.write(bytes(before.st_size // 2))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "target.weights has changed" in run("generate", bundle, "Hi", status=1).stderr


def test_a_cut_off_manifest_names_its_remedy_and_export_replaces_it(own_bundle, run):
    manifest = (bundle := own_bundle()) / "manifest.json"
    manifest.write_text(manifest.read_text()[:99])
    assert "dflash-trt export" in run("generate", bundle, "Hi", status=1).stderr
    Bundle.open(export_bundle(*PAIR, bundle, dtype="float32")).require_intact()


def test_a_build_clears_a_killed_ones_files_and_inspect_goes_by_its_limits(own_bundle, run, monkeypatch):
    tensorrt.install(monkeypatch)
    left = (bundle := own_bundle()) / ".target.99999999.onnx"
    left.touch()
    run("build", bundle, "--max-model-len", 300, "--max-num-seqs", 3, "--kv-inject", "native")
    summary = json.loads(run("inspect", bundle, "--json").stdout)
    assert (summary["memory"]["max_model_len"], summary["memory"]["max_num_seqs"]) == (300, 3) and not left.exists()
    (engine,) = bundle.glob("engines/*/head.engine")
    assert next(iter(summary["engines"].values()))["size_bytes"] > engine.stat().st_size
    engine.write_bytes(bytes(engine.stat().st_size))
    assert "head.engine has changed" in run("generate", bundle, "Hi", "--backend", "tensorrt", status=1).stderr
    notes = run("generate", bundle, "Hi", "--speculation", "off", "--max-new-tokens", 2).stderr
    assert "head.engine has changed" in notes and "Running on torch" in notes


def test_caches_beyond_a_memory_limit(exported, run, monkeypatch, tmp_path):
    bundle, flags = exported(), ("Hi", "--max-num-seqs", 256, "--backend", "torch", "--speculation", "chain")
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (200 << 20), usual[1]))
    try:
        assert "out of memory" in run("generate", bundle, *flags, status=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)
    (limit := tmp_path / "memory.max").write_text("1000000\n")
    monkeypatch.setattr("dflash_trt.base.machine._CONTAINER_LIMITS", [limit])
    monkeypatch.setattr(psutil, "swap_memory", lambda: type("Swap", (), {"total": 0}))
    assert "This model needs" in run("generate", bundle, *flags, status=1).stderr


def test_escape_codes_are_shown_as_text(exported, run, tmp_path):
    (config := tmp_path / "a.toml").write_text('"\\u001b]0;x\\u0007" = 1')
    (prompts := tmp_path / "\x1b[2J.txt").write_text("Hi")
    flags = ("--baselines", "none", "--speculation", "off", "--max-new-tokens", 2, "--output", tmp_path / "out")
    shown = [
        run("generate", exported(), "--config", config, status=1).output,
        run("bench", exported(), "--prompts", prompts, *flags).output,
        (tmp_path / "out" / "bench.md").read_text(),
    ]
    assert all("x1b" in text and "\x1b" not in text for text in shown)


def test_a_misused_call_gets_its_remedy_or_what_was_meant(exported):
    hi, short = {"role": "user", "content": "Hi"}, Options(max_new_tokens=4)
    with load(exported(), speculation="off") as engine:
        for call, remedy in (
            (lambda: engine.generate_many("Hi"), "use `generate`"),
            (lambda: engine.generate_many(hi), "use `generate`"),
            (lambda: list(engine.generate_many([hi])), "list of messages"),
            (lambda: engine.generate("Hi", {"max_new_tokens": 4}), "Give an Options"),
            (lambda: engine.generate("Hi", [short]), "Give an Options"),
            (lambda: engine.generate(["a", "b"]), "generate_many"),
            (lambda: engine.generate([[hi], [hi]]), "generate_many"),
            (lambda: engine.generate(b"Hi"), "is a bytes"),
            (lambda: engine.generate([hi, "b"]), "Each message needs"),
            (lambda: engine.generate([hi | {"content": [{"type": "input_audio"}]}]), "text and images"),
        ):
            with pytest.raises(DFlashError, match=remedy):
                call()
        parts = [hi | {"content": [{"type": "text", "text": "Hi"}]}]
        assert engine.generate(parts, short).text == engine.generate("Hi", short).text
