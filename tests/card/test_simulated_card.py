"""The real commands on fake CUDA tensors. `make test-card` runs these with a CUDA build of torch."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dflash_trt.bench.sizes import QWEN_27B
from tests.support.pairs import ROOT
from tests.support.rehearsal import few_layers, write_configs
from tests.support.serving import serving, wait_until

pytestmark = pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available(), reason="it is for `make test-card`"
)
SIMULATED = "tests.support.stand_ins.simulated_card"
STORED = ROOT / "tests" / "data" / "releases" / "0.3.0"
LENGTHS = (1, 17, 33, 70, 130, 200, 300, 500, 1000, 2100, 5000)


@pytest.fixture(autouse=True)
def _an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def the_27b(monkeypatch, tmp_path):
    monkeypatch.setenv("SIMULATED_MODEL", "27B")
    return [*write_configs(few_layers(QWEN_27B), tmp_path), "--quantize", "int4", "--max-model-len", 131072]


def simulated(*arguments):
    command = [sys.executable, "-m", SIMULATED, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def compilations(log):
    return re.findall("simulated card: compiled (.*)", log)


def ask(server, length, **options):
    prompt = [(length + index) % 200 for index in range(length)]
    status, text = server.fetch("/v1/completions", {"prompt": prompt, "max_tokens": 40, "ignore_eos": True} | options)
    assert status == 200, text + server.log.read_text()[-3000:]
    return json.loads(text)["usage"]


def test_the_27b_compiles_nothing_once_the_server_is_ready(the_27b):
    with serving(*the_27b, "--max-num-seqs", 4, module=SIMULATED, patience=600) as server:
        at_the_start = server.log.read_text()
        for length in LENGTHS:
            ask(server, length, temperature=length % 2, top_p=0.9)
        assert "the host waits for an upload" not in server.log.read_text()[len(at_the_start) :]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda length: ask(server, length, presence_penalty=1, logprobs=1), (9, 40, 90, 400, 71)))
        ask(server, 60, prompt_logprobs=1)
        assert ask(server, 2100, temperature=0)["prompt_tokens_details"]["cached_tokens"] >= 2000
        assert compilations(server.log.read_text()[len(at_the_start) :]) == []
    assert "Going on with" not in at_the_start and len(compilations(at_the_start)) > 40


def test_two_ranks_with_an_int8_cache_make_the_same_exchanges(the_27b):
    flags = ("--tensor-parallel-size", 2, "--kv-cache-dtype", "int8", "--max-num-seqs", 1, "--speculation", "tree")
    with serving(*the_27b, *flags, module=SIMULATED, patience=600) as server:
        for length in (700, 20, 700):
            ask(server, length)

        def exchanges(rank):
            return re.findall(rf"simulated card: rank {rank} (.*)", server.log.read_text())

        wait_until(lambda: len(exchanges(1)) >= len(exchanges(0)))
        assert exchanges(0) == exchanges(1) and "allreduce torch.bfloat16 [1, 16, 5120] captured=True" in exchanges(0)
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Going on with" not in server.log.read_text()


def test_doctor_full(tmp_path):
    done = simulated("doctor", "--full", "--output", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    parts = {name: part for section in ("kernels", "backends", "timings") for name, part in report[section].items()}
    assert done.returncode == 0 and {name: part for name, part in parts.items() if "failure" in part} == {}
    assert {kernel["candidate"] for kernel in report["kernels"].values()} == {"triton"}
    assert "the same tokens and rounds" in report["backends"]["torch with a hybrid toy"]["checks"][-1]
    assert [(len(part["times"]), part["stages_without_graphs"]) for part in report["timings"].values()] == [
        (1, []),
        (12, []),
        (12, []),
    ]


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("device", "found two different devices"), ("read", "a capture cannot wait for the device")],
)
def test_a_planted_fault_is_found(monkeypatch, fault, complaint):
    monkeypatch.setenv("SIMULATED_FAULT", fault)
    done = simulated("generate", STORED / "dspark", "Hi", "--speculation", "chain", "--max-new-tokens", 9)
    assert done.returncode == 1 and complaint in done.stderr
