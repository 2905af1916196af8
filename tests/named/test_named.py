"""Running a model by its name or folder: its drafter, its limits, and the cache."""

import errno
import json
import os
import pty
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from dflash_trt import DFlashError, Options, load
from dflash_trt.checkpoints import known
from dflash_trt.export import writer
from dflash_trt.named import preparing
from dflash_trt.named.cache import Variant, cached_bundles
from dflash_trt.runtime.sizing import choice as sizing
from dflash_trt.verify.building import Builds
from tests.support.pairs import ROOT, copy_pair, edit_json, recorded
from tests.support.stand_ins import tensorrt

ROW = recorded("qwen3")[0]
CHAIN = ("--speculation", "chain", "--max-new-tokens", 48)


@pytest.fixture
def target(tmp_path, monkeypatch):
    """A checkpoint that has a known drafter, and an empty cache."""
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))
    pair = copy_pair("qwen3", tmp_path)
    monkeypatch.setitem(known.DRAFTERS, "target", str(pair / "drafter"))
    return pair / "target"


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("Qwen/Qwen3.6-27B", "z-lab/Qwen3.6-27B-DFlash"),
        ("someone/qwen3.6-27b-AWQ-INT4", "z-lab/Qwen3.6-27B-DFlash"),
        ("hub/models--Qwen--Qwen3-8B-FP8/snapshots/0123", "z-lab/Qwen3-8B-DFlash-b16"),
        ("someone/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", str(known.SHIPPED_DRAFTER)),
        ("Qwen/Qwen3-8B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507", None),
    ],
)
def test_known_drafters(model, drafter):
    assert known.known_drafter(model) == drafter


def test_a_model_is_exported_once_and_again_when_it_changes_or_is_damaged(run, target):
    def generate():
        result = run("generate", target, ROW["prompt"], "--json", *CHAIN)
        answer = json.loads(result.stdout)
        assert answer["token_ids"] == ROW["token_ids"] and answer["rounds"][:5] == ROW["rounds"][:5]
        assert "Drafts come from" in result.stderr and "512 tokens" in result.stderr and len(cached_bundles()) == 1
        return "Exporting" in result.stderr

    assert [generate(), generate()] == [True, False]
    os.utime(target / "model.safetensors", (0, 0))
    assert generate()
    (cached_bundles()[0].folder / "target.weights").write_bytes(b"")
    assert generate()
    assert str(target) in run("cache", "list").stdout
    assert "not in the cache" in run("cache", "clear", "other", status=1).stderr
    run("cache", "clear", target)
    assert "no models" in run("cache").stdout


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_another_drafter_gets_the_weights_of_the_target_as_they_are(target, exported, monkeypatch, quantize):
    expected, written, write = exported(quantize=quantize), [], writer.write_graph_files
    monkeypatch.setattr(writer, "write_graph_files", lambda *given: written.append(given[1]) or write(*given))

    def bundle(draft):
        written.clear()
        return preparing.prepared(str(target), Variant(draft, quantize), lambda _: None, "float32").folder

    bundle("none")
    paired = bundle(None)
    assert written == ["drafter", "context"]
    for name in ("target.weights", "head.weights", "target.onnx", "head.onnx"):
        assert (paired / name).read_bytes() == (expected / name).read_bytes()
    os.utime(target / "model.safetensors", (0, 0))
    bundle("none")
    assert written == ["target", "head"]


@pytest.mark.exhaustive
def test_two_starts_share_the_work(target):
    command = [sys.executable, "-m", "dflash_trt", "generate", target, ROW["prompt"], "--json", *map(str, CHAIN)]
    starts = [subprocess.Popen(command, cwd=ROOT, stdout=-1, stderr=-1, text=True) for _ in range(2)]
    outputs, notes = zip(*(start.communicate() for start in starts), strict=True)
    assert [json.loads(output)["token_ids"] for output in outputs] == [ROW["token_ids"]] * 2
    assert sum("This is done once" in own for own in notes) == 1 and all("lookup alone" in own for own in notes)


def test_a_known_drafter_that_does_not_suit_is_left_out_and_a_given_one_is_refused(run, target, exported):
    edit_json(target.parent / "drafter", num_target_layers=99)
    assert "Going on without the drafter" in run("generate", target, "Hi", *CHAIN).stderr
    assert "not trained for" in run("generate", target, "Hi", "--draft", target.parent / "drafter", status=1).stderr
    assert "is a bundle" in run("generate", exported(), "Hi", "--quantize", "int8", status=1).stderr


def test_on_a_gpu_the_engines_are_built_once(target, monkeypatch):
    tensorrt.install(monkeypatch)
    builds, build = [], Builds.build
    monkeypatch.setattr("dflash_trt.named.opening.default_dtype", lambda: "float32")
    monkeypatch.setattr(Builds, "by_speed", lambda builds: [builds.records[-1].attention, "torch"])
    monkeypatch.setattr(Builds, "build", lambda *arguments: builds.append(build(*arguments)))
    for _ in range(2):
        with load(target, speculation="chain") as engine:
            assert "tensorrt" in engine.backend
            assert engine.generate(ROW["prompt"], Options(max_new_tokens=48)).token_ids == ROW["token_ids"]
    assert [path.name[-5:] for path in builds] == ["512x4"]


@pytest.mark.parametrize(
    "broken",
    [
        "dflash_trt.verify.route_trial._engine_seconds",
        "dflash_trt.verify.building.build_engine_set",
        "dflash_trt.verify.checks.check_engines",
        "dflash_trt.backends.choice.open_engines",
    ],
    ids=["trial", "build", "check", "start"],
)
@pytest.mark.exhaustive(but=["trial", "start"])
def test_a_failure_on_the_way_to_engines_ends_on_torch_and_is_not_repeated(target, monkeypatch, caplog, broken):
    def fail(*_):
        failures.append(broken)
        raise RuntimeError("planted")

    failures = []
    tensorrt.install(monkeypatch)
    monkeypatch.setattr("dflash_trt.named.opening.default_dtype", lambda: "float32")
    monkeypatch.setattr("dflash_trt.engines.build._forms_of_attention", lambda *_: [("native", False)])
    monkeypatch.setattr("dflash_trt.verify.checks.check_engines", lambda *_: None)
    monkeypatch.setattr(broken, fail)
    for _ in range(2):
        with load(target, speculation="chain") as engine:
            assert engine.backend.startswith("torch")
            assert engine.generate(ROW["prompt"], Options(max_new_tokens=9)).token_ids == ROW["token_ids"][:9]
    assert len(failures) == 1 and "planted" in caplog.text


def test_limits_suit_the_card_and_a_refusal_says_what_would_fit(target, monkeypatch):
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "vocab_size": 151936}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072}
    edit_json(target, layer_types=..., **sizes)  # Qwen3-32B's

    def limits(gigabytes, quantize, length=None):
        monkeypatch.setattr(sizing, "device_memory", lambda _: gigabytes * 10**9)
        footprint = preparing._planned(str(target), Variant(quantize=quantize), "bfloat16")
        chosen = sizing.chosen_limits(footprint, SimpleNamespace(device=torch.device("meta")), length, None)
        return chosen.max_model_len, chosen.max_num_seqs, chosen.kv_cache_dtype

    monkeypatch.setattr("dflash_trt.runtime.sizing.plan.shares_host_memory", lambda _: False)

    assert [limits(24, "int4"), limits(80, "int4"), limits(80, "int4", 8192)] == [
        (32768, 1, "int8"),
        (131072, 4, "auto"),
        (8192, 8, "auto"),
    ]
    with pytest.raises(DFlashError, match="It would fit with --quantize int4"):
        limits(24, None)


def test_chat_keeps_its_history_until_it_is_cleared(run, exported):
    flags = ("--speculation", "chain", "--max-new-tokens", 8)
    result = run("chat", exported(), *flags, stdin=f"Hi\nMore\n{'x' * 600}\n/clear\n\nHi\n/exit\nIgnored\n")
    with load(exported(), speculation="off") as engine:
        first = engine.generate("Hi", Options(max_new_tokens=8)).text
        turns = zip(("user", "assistant", "user"), ("Hi", first, "More"), strict=True)
        second = engine.generate([{"role": role, "content": text} for role, text in turns], Options(max_new_tokens=8))
    assert result.stdout == f"{first}\n{second.text}\n{first}\n" and "too long" in result.stderr


def test_thinking_follows_the_drafter(target):
    (target / "chat_template.jinja").write_text("{{ messages[0].content }}{{ enable_thinking }}")
    edit_json(target.parent / "drafter", trained_with_thinking=False)
    with load(target, speculation="off") as engine:
        asked = Options(chat_template_kwargs={"enable_thinking": True})
        assert [engine.tokenizer.decode(engine.encode("Hi", own)) for own in (None, asked)] == ["HiFalse", "HiTrue"]


def test_a_complete_cache_serves_from_a_read_only_file_system(run, target, monkeypatch):
    first, real_open = run("generate", target, "Hi", *CHAIN).stdout, os.open

    def read_only(path, flags, *others, **keywords):
        if str(path).startswith(os.environ["DFLASH_TRT_CACHE"]) and flags & (os.O_RDWR | os.O_WRONLY):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        return real_open(path, flags, *others, **keywords)

    monkeypatch.setattr(os, "open", read_only)  # permissions would not stop root
    assert run("generate", target, "Hi", *CHAIN).stdout == first
    assert "Read-only file system" in run("generate", target, "Hi", "--quantize", "int8", status=1).stderr


def test_verify_takes_a_models_name_and_a_folder_that_the_cache_lists(run, target):
    run("generate", target, "Hi", *CHAIN)
    (cached,) = cached_bundles()
    for name in (target, cached.folder.name):
        assert "No fault found" in run("verify", name).stdout
    assert cached_bundles() == [cached]


def test_one_flag_means_the_same_in_every_command(run, target, tmp_path):
    run("export", "--model", target, "--draft", "none", "--output", tmp_path / "alone")
    assert "drafter" not in run("inspect", target, "--draft", "none", "--json").stdout
    (tmp_path / "own.toml").write_text(f'model = "{tmp_path / "alone"}"\nspeculation = "off"\nmax-new-tokens = 5')
    expected = run("generate", tmp_path / "alone", "Hi", "--speculation", "off", "--max-new-tokens", 5).stdout
    assert run("generate", "--config", tmp_path / "own.toml", "Hi").stdout == expected


def test_a_model_without_a_generation_config_is_sampled_and_says_so(run, target):
    (target / "generation_config.json").unlink()
    flags = ("--speculation", "off", "--max-new-tokens", 20, "--seed", 1)
    sampled, greedy = (run("chat", target, *flags, *more, stdin="Hi\n/help") for more in ((), ("--temperature", 0)))
    assert "temperature 1" in sampled.stderr and sampled.stdout != greedy.stdout
    assert sampled.stdout.endswith("Ctrl-D ends.\n")


def test_lines_that_are_pasted_together_are_one_message():
    ours, theirs = pty.openpty()
    script = "from dflash_trt.cli.chat import _typed_lines; import sys; print(list(_typed_lines()), file=sys.stderr)"
    with subprocess.Popen([sys.executable, "-c", script], stdin=theirs, stdout=theirs, stderr=subprocess.PIPE) as chat:
        for typed in (b"one\ntwo\n", b"/exit\n"):
            shown = b""
            while not shown.endswith(b"> "):
                shown += os.read(ours, 1024)
            os.write(ours, typed)
        assert chat.stderr.read().endswith(b"['one\\ntwo']\n")
