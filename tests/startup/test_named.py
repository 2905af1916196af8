"""Running a model by its name or folder: its drafter, its limits, and the cache."""

import errno
import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

from dflash_trt import Options, load
from dflash_trt.base.errors import DiskError
from dflash_trt.bundle import manifest
from dflash_trt.checkpoints import known
from dflash_trt.export import writer
from dflash_trt.startup import preparing
from dflash_trt.startup.args import EngineArgs
from dflash_trt.startup.bundle_cache import CachedBundle, Variant, bundles_of_target, cached_bundles
from tests.support.pairs import ROOT, copy_pair, edit_json, recorded, snapshot
from tests.support.stand_ins import cuda, tensorrt

ROW = recorded("qwen3")[0]
CHAIN = ("--speculation", "chain", "--max-new-tokens", 48)


@pytest.fixture
def target(tmp_path, monkeypatch):
    """A checkpoint that has a known drafter, and an empty cache."""
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))
    pair = copy_pair("qwen3", tmp_path)
    monkeypatch.setitem(known.DRAFTERS, "target", (str(pair / "drafter"),))
    return pair / "target"


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("Qwen/Qwen3.6-27B", "z-lab/Qwen3.6-27B-DFlash"),
        ("someone/qwen3.6-27b-AWQ-INT4", "z-lab/Qwen3.6-27B-DFlash"),
        ("hub/models--Qwen--Qwen3-8B-FP8/snapshots/0123", "tencent/Qwen3-8B-DSpine-b16"),
        ("someone/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", str(known.SHIPPED_DRAFTER)),
        ("Qwen/Qwen3-8B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507", None),
    ],
)
def test_known_drafters(model, drafter):
    assert next(iter(known.known_drafters(model)), None) == drafter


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


def test_clearing_all_removes_kernels_and_measurements_and_nothing_of_the_users(run, tmp_path, monkeypatch):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path))
    key, theirs = "0123456789abcdef", {"kernels/mine.so", "results/run-1.json", "timing-notes.txt"}
    ours = {
        f"kernels/{key}.so",
        f"kernels/{key}.so.sha256",
        f"results/Costs-{key}.json",
        "timing-tensorrt-11-sm89.cache",
    }
    for path in map(tmp_path.joinpath, ours | theirs):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    run("cache", "clear")
    assert {name for name in ours | theirs if (tmp_path / name).exists()} == theirs


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_another_drafter_gets_the_weights_of_the_target_as_they_are(target, exported, monkeypatch, quantize):
    expected, written, write = exported(quantize=quantize), [], writer.write_graph_files
    monkeypatch.setattr(writer, "write_graph_files", lambda *given: written.append(given[1]) or write(*given))

    def bundle(draft):
        written.clear()
        return preparing.bundle_for(target, EngineArgs(draft=draft, quantize=quantize)).folder

    bundle("none")
    paired = bundle(None)
    assert written == ["drafter", "context"]
    for name in ("target.weights", "head.weights", "target.onnx", "head.onnx"):
        assert (paired / name).read_bytes() == (expected / name).read_bytes()
    os.utime(target / "model.safetensors", (0, 0))
    bundle("none")
    assert written == ["target", "head"]
    monkeypatch.setattr("dflash_trt.startup.bundle_cache.VERSION", "later")  # which may fit int4 better
    assert bool(list(bundles_of_target(str(target)))) == (quantize is None)


@pytest.mark.exhaustive
def test_two_starts_share_the_work(target):
    command = [sys.executable, "-m", "dflash_trt", "generate", target, ROW["prompt"], "--json", *map(str, CHAIN)]
    starts = [subprocess.Popen(command, cwd=ROOT, stdout=-1, stderr=-1, text=True) for _ in range(2)]
    outputs, notes = zip(*(start.communicate() for start in starts), strict=True)
    assert [json.loads(output)["token_ids"] for output in outputs] == [ROW["token_ids"]] * 2
    assert sum("This is done once" in note for note in notes) == 1 and all("lookup alone" in note for note in notes)


def test_a_known_drafter_that_does_not_suit_is_left_out_and_a_given_one_is_refused(run, target, exported):
    edit_json(target.parent / "drafter", num_target_layers=99)
    assert "Going on without the drafter" in run("generate", target, "Hi", *CHAIN).stderr
    assert "not trained for" in run("generate", target, "Hi", "--draft", target.parent / "drafter", status=1).stderr
    assert "is a bundle" in run("generate", exported(), "Hi", "--quantize", "int8", status=1).stderr


def test_the_next_drafter_is_taken_when_one_cannot_be_had_or_loaded_and_is_kept(run, target, monkeypatch, tmp_path):
    good = target.parent / "drafter"
    cut = shutil.copytree(good, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((good / "model.safetensors").read_bytes()[:-9])
    monkeypatch.setitem(known.DRAFTERS, "target", (str(tmp_path / "absent"), str(cut), str(good)))
    notes = run("generate", target, "Hi", *CHAIN).stderr
    assert notes.count("Going on without the drafter") == 2 and f"Drafts come from {good}" in notes
    shutil.copy(good / "model.safetensors", cut)
    notes = run("generate", target, "Hi", *CHAIN).stderr
    assert "Going on" not in notes and "Exporting" not in notes and f"Drafts come from {good}" in notes


@pytest.fixture
def with_tensorrt(target, monkeypatch):
    """On a GPU whose TensorRT has one form of attention, which is as fast as torch."""
    tensorrt.install(monkeypatch)
    cuda.replace_everywhere(monkeypatch, "default_dtype", lambda gpu: "float32")
    monkeypatch.setattr("dflash_trt.startup.buildable._forms_of_attention", lambda *_: [("native", False)])
    return target


def backend_that_answers(target):
    with load(target, speculation="chain") as engine:
        assert engine.generate(ROW["prompt"], Options(max_new_tokens=9)).token_ids == ROW["token_ids"][:9]
        return engine.backend.split()[0]


def deployment_of(run, *arguments):
    return json.loads(run("inspect", *arguments, "--json").stdout)["deployment"]


def test_on_a_gpu_the_engines_are_built_once(with_tensorrt, run, caplog):
    assert deployment_of(run, with_tensorrt)["unless_faster"] == ["torch"]
    assert [backend_that_answers(with_tensorrt) for _ in range(2)] == ["tensorrt"] * 2
    (engines,) = cached_bundles()[0].folder.glob("engines/*")
    assert engines.name.endswith("512x4") and caplog.text.count("Building with") == 1
    shown = deployment_of(run, with_tensorrt)
    assert (shown["backend"], shown["or_else"]) == ("tensorrt with TensorRT's own attention", ["torch"])


@pytest.mark.exhaustive
def test_the_sample_of_a_start_that_was_killed_is_removed(with_tensorrt):
    folder = preparing.bundle_for(with_tensorrt, EngineArgs()).folder
    (folder / ".sample.killed.partial" / "new").mkdir(parents=True)
    assert backend_that_answers(with_tensorrt) == "tensorrt" and not list(folder.glob(".*"))


@pytest.mark.parametrize("broken", ["autotune.scratch_folder", "sample.write_graph_files"])
@pytest.mark.exhaustive(but=["sample.write_graph_files"])
def test_a_start_that_cannot_write_its_sample_ends_on_torch(with_tensorrt, run, monkeypatch, caplog, broken):
    def fail(*_):
        raise DiskError("planted")

    with monkeypatch.context() as patch:
        patch.setattr(f"dflash_trt.startup.{broken}", fail)
        assert backend_that_answers(with_tensorrt) == "torch" and "planted" in caplog.text
    assert "unless_faster" in deployment_of(run, with_tensorrt)


@pytest.mark.exhaustive
def test_engines_that_failed_with_many_slots_are_tried_with_fewer(with_tensorrt, monkeypatch):
    assert backend_that_answers(with_tensorrt) == "tensorrt"
    with monkeypatch.context() as patch:
        patch.setattr("dflash_trt.backends.deployment.TensorRtBackend", None)
        with load(with_tensorrt, speculation="chain", max_num_seqs=4) as engine:
            assert engine.backend.startswith("torch")
    assert backend_that_answers(with_tensorrt) == "tensorrt"


def test_no_engines_are_built_where_torch_is_faster(with_tensorrt, run, monkeypatch):
    clock = iter([1, 1, 2, 2])  # a round and a chunk, first on torch. A second timing would find no more
    cuda.replace_everywhere(monkeypatch, "graph_seconds", lambda work: next(clock))
    assert [backend_that_answers(with_tensorrt) for _ in range(2)] == ["torch"] * 2
    assert deployment_of(run, with_tensorrt)["backend"] == "torch" and not list(
        cached_bundles()[0].folder.glob("engines")
    )


@pytest.mark.parametrize(
    ("broken", "error", "attempts"),
    [
        ("dflash_trt.startup.sample.build_graphs", RuntimeError, 1),
        ("dflash_trt.startup.building.build_engine_set", RuntimeError, 1),
        ("dflash_trt.verify.checks.check_engines", RuntimeError, 1),
        ("dflash_trt.backends.deployment.TensorRtBackend", RuntimeError, 1),
        ("dflash_trt.startup.building.require_space", DiskError, 2),
    ],
    ids=["sample", "build", "check", "start", "disk"],
)
@pytest.mark.exhaustive(but=["build", "disk"])
def test_a_failure_on_the_way_to_engines_ends_on_torch_and_is_repeated_only_if_it_may_pass(
    with_tensorrt, monkeypatch, caplog, broken, error, attempts
):
    def fail(*_):
        failures.append(broken)
        raise error("planted")

    failures = []
    monkeypatch.setattr("dflash_trt.verify.checks.check_engines", lambda *_: None)
    monkeypatch.setattr(broken, fail)
    assert [backend_that_answers(with_tensorrt) for _ in range(2)] == ["torch"] * 2
    assert len(failures) == attempts and "planted" in caplog.text


@pytest.mark.parametrize("flags", [(), ("--max-model-len", 300), ("--kv-cache-dtype", "int8", "--max-num-seqs", 3)])
def test_inspect_prints_the_deployment_that_serve_takes(run, target, monkeypatch, flags):
    def note(service, *_):
        engine = service.engine
        taken.extend([engine.backend.split()[0], engine.max_model_len, engine.max_num_seqs, engine.max_total_tokens])

    taken, before = [], deployment_of(run, target, *flags)
    monkeypatch.setattr("dflash_trt.serve.server.run_server", note)
    assert (
        f"Drafts come from {before['drafter']}"
        in run("serve", target, "--port", 0, "--speculation", "chain", *flags).stderr
    )
    assert taken == [before[name] for name in ("backend", "max_model_len", "max_num_seqs", "max_total_tokens")]
    assert deployment_of(run, target, *flags) == before and before["drafter"] == str(target.parent / "drafter")


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(run, target, monkeypatch):
    (target / "model.safetensors").unlink()
    cuda.replace_everywhere(monkeypatch, "host_memory", lambda: 1 << 18)
    assert "This model needs" in run("generate", target, "Hi", status=1).stderr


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
        assert [engine.tokenizer.decode(engine.encode("Hi", given)) for given in (None, asked)] == ["HiFalse", "HiTrue"]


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
        assert "No fault found" in run("verify", name, *["--language-model-only"] * (name != target)).stdout
    assert cached_bundles() == [cached]
    shutil.copytree(cached.folder, cached.folder.with_name("target-of.another-drafter"))
    assert "No fault found" in run("verify", target).stdout


def test_one_flag_means_the_same_in_every_command(run, target, tmp_path):
    run("export", "--model", target, "--draft", "none", "--output", tmp_path / "alone")
    assert deployment_of(run, target, "--draft", "none")["drafter"] is None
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


@pytest.mark.parametrize("news", [{"format_version": manifest.FORMAT_VERSION + 1}, {"a_later_setting": 1}])
def test_a_cached_bundle_of_a_newer_release_is_kept(run, target, exported, news):
    folder = CachedBundle.of(str(target), Variant(known.DRAFTERS["target"][0]), "float32").folder
    path = shutil.copytree(exported(), folder) / manifest.MANIFEST
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("format", "checksum")}
    edit_json(path, **news, checksum=manifest._checksum(values | news))
    before = snapshot(folder)
    message = run("generate", target, "Hi", "--backend", "onnxruntime", status=1).stderr
    assert "newer release" in message and f"cache clear {folder.name}" in message and snapshot(folder) == before
    listed = run("cache", "list").stdout
    assert "newer" in listed and "damaged" not in listed
    run("cache", "clear", folder.name)
    assert not folder.exists()
