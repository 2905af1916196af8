import json
import os
import re
import signal
import subprocess
import sys

import click
import pytest
import torch

import dflash_trt
from dflash_trt.bench import checkup
from dflash_trt.cli.main import cli
from tests.support.pairs import REFERENCE, ROOT, recorded

ROWS = recorded("qwen3")
PAIR = ("--model", REFERENCE / "qwen3" / "target", "--draft", REFERENCE / "qwen3" / "drafter")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from dflash_trt.cli.main import main; main()"


def python(code, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_and_completion_import_no_torch():
    assert "generate" in python(WITHOUT_TORCH, "--help") and "--anchors" in python(WITHOUT_TORCH, "train", "--help")
    assert "plain,tensorrt" in python(
        WITHOUT_TORCH,
        _DFLASH_TRT_COMPLETE="bash_complete",
        COMP_WORDS="dflash-trt generate b --backend te",
        COMP_CWORD="4",
    )


@pytest.mark.parametrize("command", ["generate b", "bench b", "train --model m --output o"])
def test_too_large_a_prompt_file_is_refused_before_torch_is_imported(tmp_path, command):
    with (path := tmp_path / "prompts.jsonl").open("wb") as file:
        file.truncate((1 << 30) + 1)
    arguments = [sys.executable, "-c", WITHOUT_TORCH, *command.split(), "--prompts", path]
    assert "over the limit of 1024 MiB" in subprocess.run(arguments, capture_output=True, text=True).stderr


def test_a_deployed_runtime_loads_no_exporter(exported):
    code = (
        "import sys, dflash_trt as d; engine = d.load(sys.argv[1], speculation='chain');"
        "engine.generate('Hi', d.Options(max_new_tokens=2)); print(*sys.modules)"
    )
    assert not re.search(
        r"dflash_trt\.(export|engines\.(build|prepare|toolchain)|train|bench)", python(code, exported())
    )


def test_the_public_api():
    assert all(getattr(dflash_trt, name).__name__ == name for name in dflash_trt.__all__)


def test_doctor_full_checks_each_backend_and_times_a_toy(run, tmp_path):
    shown = run("doctor", "--full", "--output", tmp_path / "report.json").stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert list(report["backends"]) == ["torch with a dense toy", "onnxruntime with a dense toy"]
    assert all("all the target's own" in own["checks"][-1] for own in report["backends"].values())
    crowd, timing, with_int8 = report["timings"].values()
    times = [own for part in (crowd, timing, with_int8) for own in part["times"]]
    assert len(times) == 1 + 2 * 12 and all(own["seconds"] > 0 < own["floor_seconds"] for own in times)
    assert "arrivals" in times[0]["work"] and any("in int8" in problem for problem in with_int8["kernels"])
    assert report["packages"]["torch"] and all(timing["largest_costs_seconds"].values()) and "Floor" in shown


@pytest.mark.exhaustive
def test_doctor_full_times_without_onnx_or_transformers_and_goes_on_after_a_failure(tmp_path):
    blocked = [
        "onnx",
        "onnx_ir",
        "onnxscript",
        "polygraphy",
        "tensorrt_rtx",
        "matplotlib",
        "llguidance",
        "transformers",
    ]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({blocked}))")
    code = "from dflash_trt.cli.main import main; main()"
    python(code, "doctor", "--full", "--output", tmp_path / "report.json", PYTHONPATH=str(tmp_path))
    report = json.loads((tmp_path / "report.json").read_text())
    assert all(list(checked) == ["failure"] for checked in report["backends"].values())
    assert all(own["times"] for own in report["timings"].values()) and len(report["kernels"]) > 15


def test_parts_of_doctor_full_that_crash_or_hang_leave_the_rest_of_the_report_whole(run, tmp_path, monkeypatch):
    def parts(machine, folder, real=checkup.parts):
        first, second, *_ = real(machine, folder)
        yield from (first, ("backends", "a crash", os.abort))
        saved.update(json.loads((tmp_path / "report.json").read_text()))
        monkeypatch.setattr(checkup, "LONGEST_PART_S", 0.1)
        yield "timings", "a hang", signal.pause
        monkeypatch.setattr(checkup, "LONGEST_PART_S", 100)
        yield second

    saved = {}
    monkeypatch.setattr(checkup, "parts", parts)
    shown = run("doctor", "--full", "--output", tmp_path / "report.json").stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(saved["kernels"]) == 1 and saved["backends"] == report["backends"]
    assert [list(kernel) for kernel in report["kernels"].values()] == [["candidate", "reason", "failed"]] * 2
    assert "crashed, with the status -6" in shown and "hung" in report["timings"]["a hang"]["failure"]


def test_generate_json(run, exported):
    lines = [
        {"prompt": ROWS[0]["prompt"]},
        {"messages": [{"role": "user", "content": ROWS[1]["prompt"]}]},
        {"prompt_ids": ROWS[2]["prompt_ids"]},
    ]
    flags = ("--json", "--max-new-tokens", 48, "--speculation", "chain", "--max-num-seqs", 2)
    result = run(
        "generate", exported(), "--prompts", "-", *flags, stdin="\r\n".join(map(json.dumps, lines)).encode("utf-16")
    )
    for line, row in zip(map(json.loads, result.stdout.splitlines()), ROWS[:3], strict=True):
        assert list(line) == ["prompt_ids", "token_ids", "text", "finish_reason", "rounds", "timings"]
        assert (line["prompt_ids"], line["token_ids"], line["finish_reason"]) == (
            row["prompt_ids"],
            row["token_ids"],
            "length",
        )
        assert line["rounds"][: len(row["rounds"])] == row["rounds"] and list(line["timings"]) == [
            "prefill_s",
            "decode_s",
        ]


def test_generate_streams_text_then_statistics(run, exported):
    flags = ("generate", exported(), "Hi", "--raw", "--temperature", 0.7, "--seed", 3, "--max-new-tokens", 20)
    result, line = run(*flags), json.loads(run(*flags, "--json").stdout)
    assert result.stdout_bytes.decode() == line["text"] + "\n" and line["prompt_ids"] == [39, 72]
    assert re.search(
        rf"Running on \w+ on .*\n{len(line['token_ids'])} tokens in .* acceptance length", result.stderr, re.S
    )


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ((), 2, "either a PROMPT or --prompts"),
        (("",), 1, "prompt is empty"),
        (("--prompts", "nowhere.jsonl"), 1, "Cannot read nowhere.jsonl"),
        (("x" * 600,), 1, "has 619 tokens"),
        (("x" * 100_000,), 1, "far too many tokens"),
        (("Hi", "--temperature", "nan"), 1, "`temperature`"),
        (("Hi", "--max-model-len", 9999), 1, "from 2 to 512"),
        (("Hi", "--max-num-seqs", 10**9), 1, "from 1 to 256"),
        (("Hi", "--verify-rows", 4), 1, "goes with --speculation chain"),
        (("Hi", "--verify-rows", 9, "--speculation", "chain"), 1, "2 to 8 rows"),
        pytest.param(
            ("Hi", "--backend", "tensorrt"),
            1,
            "no NVIDIA GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is one"),
        ),
    ],
)
def test_mistakes_get_one_message(run, exported, flags, status, message):
    result = run("generate", exported(), *flags, status=status)
    assert message in result.stderr and result.stderr.count("Error:") == 1 and not result.stdout


def test_a_bad_prompt_is_reported_before_any_is_answered(run, exported, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "Hi"}\n{"prompt_ids": [272]}\n')
    result = run("generate", exported(), "--prompts", tmp_path / "p.jsonl", status=1)
    assert "p.jsonl, line 2" in result.stderr and not result.stdout
    assert "not a bundle" in run("generate", tmp_path, "Hi", status=1).stderr


def test_a_config_gives_defaults_and_flags_win(run, tmp_path):
    config = tmp_path / "recipe.toml"
    text = f"block_size = 3\n[export]\ndtype = 'float16'\noutput = '{tmp_path / 'b'}'\n[build]\nsm = 8.9\n"
    config.write_text(text, encoding="utf-16", newline="\r\n")
    run("export", *PAIR, "--config", config, "--dtype", "bfloat16")
    summary = json.loads(run("inspect", tmp_path / "b", "--json").stdout)
    assert (summary["bundle"]["dtype"], summary["drafter"]["block_size"]) == ("bfloat16", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-model-length = 4", "`max-model-length` is not a flag"),
        ("[biuld]", "names no command"),
        ("sm = ", "not valid TOML"),
        ("[export]\nmodel = 'a'", "no settings for `build`"),
        ("sm = [89]", "one value"),
        ("sm = " + "[" * 9999, "not valid TOML"),
    ],
    ids=range(6),
)
def test_a_bad_config(run, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    assert message in run("build", "bundle", "--config", tmp_path / "c.toml", status=1).stderr


def test_a_switch_in_a_config_may_have_either_name(tmp_path):
    (config := tmp_path / "c.toml").write_text("no-thinking = true\nno_prefix_caching = false\ncuda-graphs = false")
    flags = cli.commands["serve"].make_context("serve", ["b", "--config", str(config)], click.Context(cli)).params
    assert (flags["thinking"], flags["prefix_caching"], flags["cuda_graphs"]) == (False, True, False)


@pytest.mark.parametrize(
    "path", [*ROOT.glob("export/*.toml"), *ROOT.glob("engines/*.toml")], ids=lambda path: path.stem
)
def test_the_recipes_and_presets_are_read(path):
    name, arguments = ("export", []) if path.parent.name == "export" else ("build", ["bundle"])
    flags = cli.commands[name].make_context(name, [*arguments, "--config", str(path)], click.Context(cli)).params
    assert "DFlash" in flags["draft"] if name == "export" else flags["max_model_len"] >= 4096


def test_inspect(run, exported, tmp_path):
    summary = json.loads(run("inspect", exported(), "--json", "--max-model-len", 128, "--max-num-seqs", 3).stdout)
    layers, pages, row_bytes, table_bytes = 4 + 2, 3 * (6 + 1) + 1, 2 * 2 * 32 * 4, 3 * 64 * 4
    assert summary["memory"]["caches_bytes"] == layers * (pages * 32 * row_bytes + table_bytes)
    assert "causal=True window=8" in run("inspect", REFERENCE / "window" / "drafter").stdout
    assert "rope_type=llama3" in run("inspect", REFERENCE / "llama" / "target" / "config.json").stdout
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    assert "mixtral" in run("inspect", tmp_path, status=1).stderr


def test_doctor(run):
    output = run("doctor").stdout
    assert re.search(r"onnxruntime +can run", output)
    assert re.search(r"trtllm +can run", output) or 'pip install ".[trtllm]"' in output
