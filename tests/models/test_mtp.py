"""A checkpoint's own MTP head. Its recorded rounds on every backend are in test_reference.py."""

import json
import random
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

from dflash_trt import DFlashError, Options, load
from dflash_trt.decode.plan import Plan
from dflash_trt.export.pair import Pair
from dflash_trt.ops.attention.operation import AttentionProblem
from dflash_trt.text.chat.model import ChatModel
from tests.support.driving import Driver, same_answer
from tests.support.mtp import assert_drafts_as_transformers
from tests.support.pairs import MTP, REFERENCE, SPARSE, copy_pair, edit_tensors, recorded, torch_models
from tests.support.pictures import asking, noise, qwen_inputs
from tests.support.stand_ins import cuda, threaded_ranks

TEXT, ROW, WITH_ITS_HEAD = random.Random(0).choices(range(256), k=90), recorded(MTP)[0], {"draft": "mtp"}


def with_a_head(name, folder):
    """A copy of a reference pair, whose last layer is its head's layer too."""

    def add(tensors):
        layer = {key.split("layers.3.")[1]: tensor for key, tensor in tensors.items() if "layers.3." in key}
        size = len(layer["input_layernorm.weight"])
        tensors |= {f"mtp.layers.0.{key}": tensor.clone() for key, tensor in layer.items()}
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = torch.rand(size) - 0.5
        tensors["mtp.fc.weight"] = torch.randn(size, 2 * size) / size**0.5

    torch.manual_seed(0)
    edit_tensors((pair := copy_pair(name, folder)) / "target", add)
    return pair


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_next", SPARSE])
def test_each_familys_head_equals_transformers(tmp_path, name):
    pair = REFERENCE / name if name == SPARSE else with_a_head(name, tmp_path)
    assert_drafts_as_transformers(torch_models(pair, export=WITH_ITS_HEAD, prefill_rows=37), pair / "target", TEXT)


@pytest.mark.parametrize("chunk", [23, 256])
def test_the_head_reads_a_pictures_features_at_their_places(tmp_path, chunk):
    pair, images = with_a_head("qwen3_5-vision", tmp_path), [noise(0, (224, 96)), noise(1, (96, 160))]
    models = torch_models(pair, export=WITH_ITS_HEAD, prefill_rows=chunk)
    prompt = ChatModel(models.tokenizer, models.backend.tower).encode([asking("See", images[0], "and", images[1])])

    def inputs(ids):
        return {**qwen_inputs(pair / "target", images), "mm_token_type_ids": (ids == 262).long()}

    assert_drafts_as_transformers(models, pair / "target", prompt, AutoModelForImageTextToText, inputs)


def test_trees_through_our_kernel(monkeypatch):
    def answer():
        models = torch_models(REFERENCE / MTP, length=128)
        return Driver(models, Plan(6, branching=True)).answer(ROW["prompt_ids"], limit=6), models.backend.kernel_choices

    expected, _ = answer()
    cuda.enable_kernels(monkeypatch, only=(AttentionProblem,))
    found, choices = answer()
    assert same_answer(found, expected)
    assert {choice.candidate for problem, choice in choices.items() if type(problem) is AttentionProblem} == {"triton"}


def test_two_ranks_give_the_recorded_rounds(exported, monkeypatch):
    threaded_ranks.install(monkeypatch)
    with load(exported(MTP), tensor_parallel_size=2, speculation="chain", verify_rows=4) as engine:
        result = engine.generate(ROW["prompt"], Options(max_new_tokens=48))
    assert result.rounds[: len(ROW["rounds"])] == ROW["rounds"]


def test_a_model_with_no_known_drafter_uses_its_head(run, tmp_path, monkeypatch):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))
    target = shutil.copytree(REFERENCE / MTP / "target", tmp_path / "model")
    assert json.loads(run("inspect", target, "--json").stdout)["deployment"]["drafter"] == "mtp"
    result = run("generate", target, ROW["prompt"], "--json", "--max-new-tokens", 48, "--speculation", "tree")
    answer = json.loads(result.stdout)
    assert "own MTP head" in result.stderr and answer["token_ids"] == ROW["token_ids"] and max(answer["rounds"]) > 1
    assert "No fault found" in run("verify", target).stdout


def test_the_head_is_judged_by_its_tensors(tmp_path):
    def drop(*stems):
        edit_tensors(target, lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(stems)])

    target = copy_pair(MTP, tmp_path) / "target"
    drop("mtp.norm")
    with pytest.raises(DFlashError, match=r"mtp\.norm\.weight"):
        Pair(target, "mtp")
    drop("mtp.")
    with pytest.raises(DFlashError, match="Saving a model through Transformers drops them"):
        Pair(target, "mtp")
    with pytest.raises(DFlashError, match="later Qwens have an MTP head"):
        Pair(REFERENCE / "llama" / "target", "mtp")
