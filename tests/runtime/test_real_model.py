"""SmolLM2-135M-Instruct with the shipped drafter."""

from statistics import fmean

import pytest
import torch

from dflash_trt import Options, export_bundle, load
from dflash_trt.base.device import find_gpu
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.cli.demo import DRAFTER, TARGET
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.text.chat.model import ChatModel
from tests.support.driving import Driver
from tests.support.pairs import ROOT, models_of, require_on_the_hub
from tests.support.stand_ins import threaded_ranks

pytestmark = pytest.mark.real_model
PROMPTS = (ROOT / "docs" / "prompts.txt").read_text().splitlines()
NEAR_TIE = {torch.float32: 0, torch.float16: 0.1, torch.bfloat16: 0.5}  # a few steps of that type, at logits near 20


@pytest.fixture(scope="module")
def checkpoint():
    require_on_the_hub(TARGET)
    return Checkpoint(TARGET).weight_files[0].parent


def test_the_shipped_drafter_is_small():
    assert 0 < sum(path.stat().st_size for path in DRAFTER.parent.rglob("*")) <= 20e6


def test_the_demo_then_transformers_tokens_and_the_drafters_acceptance(checkpoint, run, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    output = run("demo", "--output", tmp_path / "demo").stdout
    assert "Transformers" in output and "acceptance length" in output and "dflash-trt serve" in output
    models, lengths = models_of(tmp_path / "demo"), []
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for prompt in map(ChatModel(models.tokenizer).encode, PROMPTS[:3]):
        result = Driver(models).answer(prompt, limit=40)
        logits = model(torch.tensor([prompt + result.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        behind_the_best = logits.amax(-1) - logits[range(len(logits)), result.token_ids]
        assert behind_the_best.max() <= NEAR_TIE[models.backend.dtype]
        lengths.append(result.acceptance_length)
    assert fmean(lengths) > 1.7
    if find_gpu():  # where three ranks would need three of them
        return
    threaded_ranks.install(monkeypatch)
    with load(tmp_path / "demo", tensor_parallel_size=3, speculation="chain") as engine:
        assert engine.generate(prompt, Options(max_new_tokens=40, ignore_eos=True)).token_ids == result.token_ids


@pytest.mark.exhaustive
def test_int8_gives_the_same_bits_across_the_barrier_for_trees(checkpoint, tmp_path):
    folder = export_bundle(checkpoint, DRAFTER, tmp_path / "int8", dtype="float32", quantize="int8")
    models = models_of(folder, "onnxruntime")
    prompt = ChatModel(models.tokenizer).encode(" ".join(PROMPTS[:2] * 6))[-244:]
    plain, tree = (Driver(models, plan).answer(prompt, logprobs=1) for plan in (PLAIN, Plan(16, branching=True)))
    assert len(prompt) == 244 and tree.logprobs == plain.logprobs and tree.acceptance_length > 1.2
