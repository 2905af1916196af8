import dataclasses
import gc
import json
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from dflash_trt import DFlashError
from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.bench.sizes import manifest_of, qwen3
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import target_settings
from dflash_trt.checkpoints.weights import TargetWeights
from dflash_trt.models.drafters.base import CandidateHead
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.train import budget, objective
from dflash_trt.train import run as training
from dflash_trt.train.answers import StoredExamples
from dflash_trt.train.blocks import Blocks, draft_blocks
from dflash_trt.train.group import Group
from dflash_trt.train.loop import Loop
from dflash_trt.train.options import TrainOptions
from dflash_trt.train.teacher import Teacher
from tests.support.driving import Driver, record_drafts, target_results
from tests.support.pairs import (
    HYBRID,
    REFERENCE,
    authors_run,
    copy_pair,
    edit_json,
    edit_tensors,
    recorded,
    snapshot,
    torch_models,
)

TARGET = REFERENCE / "qwen3" / "target"
SMALL = {"max_new_tokens": 24, "block_size": 4, "layers": 2, "anchors": 16, "learning_rate": 3e-3, "epochs": 1}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("data") / "prompts.txt"
    path.write_text("\n".join("".join(rng.choices("abcdef", k=rng.randint(2, 9))) for _ in range(100)))
    return path


def options_for(folder, prompts, **changes):
    return TrainOptions(str(TARGET), (str(prompts),), folder / "drafter", **SMALL | changes)


def new_teacher():
    checkpoint = Checkpoint(TARGET)
    settings = target_settings(checkpoint.config)
    return Teacher(TargetWeights(checkpoint, settings), settings, (0, 2), torch.float32, torch.device("cpu"))


def weights(folder):
    return load_file(folder / "drafter" / "model.safetensors")


@pytest.mark.parametrize("flex", [False, True])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {}),
        ("window", {}),
        ("dflash2", {}),
        ("dspark", {}),
        ("window", {"is_causal": False, "sliding_window": 3}),
    ],
)
def test_blocks_under_the_training_mask_equal_the_runtimes(tmp_path, name, changes, flex):
    """The runtime knows neither the future nor any other block, so nothing leaks from them."""
    pair = copy_pair(name, tmp_path)
    edit_json(pair / "drafter", **changes)
    models, batch, expected = torch_models(pair), [], []
    driver = Driver(models)
    seen = record_drafts(driver.decoder.drafter)
    for row in recorded(name)[:2]:
        seen.clear()
        tokens = torch.tensor(row["prompt_ids"] + driver.answer(row["prompt_ids"], limit=32).token_ids)
        _, taps = target_results(models, tokens)
        anchors = torch.tensor([position for position, _ in seen])
        batch.append(Blocks(taps, anchors, tokens[anchors]))
        expected += [logits for _, logits in seen]
    hidden = draft_blocks(models.backend.modules["drafter"], models.tables["embedding"], batch, flex=flex)
    torch.testing.assert_close(models.backend.modules["head"](hidden), torch.stack(expected), atol=3e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, prompts):
    folder = tmp_path_factory.mktemp("trained")
    shutil.copytree(TARGET, folder / "target")
    return folder, training.train(options_for(folder, prompts, epochs=8, save_every=10))


def test_acceptance_rises(trained):
    lengths = [length for _, length in trained[1].acceptance]
    assert lengths[-1] > max(1.2, lengths[0] + 0.1)


def test_the_authors_package_loads_the_checkpoint_and_gives_the_same_rounds(trained):
    models = torch_models(trained[0])
    prompt = ChatModel(models.tokenizer).encode("abcab")
    result, (tokens, rounds, _) = Driver(models).answer(prompt, limit=24), authors_run(trained[0], prompt, 32)
    assert (result.token_ids, result.rounds[:-1]) == (tokens[:24], rounds[: len(result.rounds) - 1])
    assert result.acceptance_length > 1.2


def test_the_length_of_its_texts_is_recorded_for_its_window(trained):
    assert 24 < json.loads((trained[0] / "drafter" / "config.json").read_text())["trained_length"] < 100


def test_the_card_repeats_the_command_without_local_paths(trained):
    folder = trained[0] / "drafter"
    card = (folder / "README.md").read_text()
    assert "dflash-trt train --model target --prompts prompts.txt --output drafter --max-new-tokens 24" in card
    assert str(trained[0].parent) not in card + (folder / "training.json").read_text()
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_init_continues_from_a_drafter(trained, tmp_path, prompts):
    start = str(trained[0] / "drafter")
    history = training.train(options_for(tmp_path, prompts, init=start, learning_rate=1e-6, epochs=0.1))
    assert history.acceptance[-1][1] == pytest.approx(trained[1].acceptance[-1][1], abs=0.05)
    with pytest.raises(DFlashError, match="--layers differs"):
        training.train(options_for(tmp_path, prompts, init=start, layers=3))


@pytest.mark.parametrize(
    "extras", [{}, {"optimizer": "soap", "distill": 0.5, "miss_weight": 0.3, "loss_vocab": 32, "feature_dropout": 0.1}]
)
@pytest.mark.exhaustive(but=["extras1"])
def test_an_interrupted_run_resumes_exactly(tmp_path, prompts, monkeypatch, extras):
    whole, broken = (options_for(tmp_path / name, prompts, save_every=8, epochs=1.2, **extras) for name in "ab")
    expected, step, ran = training.train(whole), Loop._step, []
    assert sum(expected.losses[-3:]) < 0.9 * sum(expected.losses[:3])

    def interrupted_once(loop, number, rate):
        ran.append(number)
        if len(ran) == 12:
            raise KeyboardInterrupt
        return step(loop, number, rate)

    monkeypatch.setattr(Loop, "_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        training.train(broken)
    assert training.train(broken).losses == expected.losses and ran[12] == 8
    torch.testing.assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), atol=0, rtol=0)


def test_online_features_equal_cached_ones(tmp_path, prompts):
    cached, online = (
        training.train(options_for(tmp_path / way, prompts, features=way, epochs=0.2)) for way in ("disk", "online")
    )
    assert online.losses == pytest.approx(cached.losses, rel=1e-3)
    assert all("features" not in load_file(path) for path in (tmp_path / "online").rglob("*cache/*/*.safetensors"))


def test_loss_decay_weighs_the_first_rows_most(tmp_path, prompts):
    assert [TrainOptions("", (), tmp_path).loss_decay(size) for size in (8, 10, 16)] == [4, 5, 7]

    def first_loss(**changes):
        return training.train(options_for(tmp_path, prompts, epochs=0.01, **changes)).losses[0]

    # With the harshest decay only the first row counts, as it does if every draft is wrong and a miss ends the block.
    assert first_loss(gamma=1e-3) == pytest.approx(first_loss(gamma=float("inf"), miss_weight=0), rel=0.02)
    assert first_loss(gamma=1e-3) != first_loss(gamma=float("inf"))


def test_the_minutes_end_a_run(tmp_path, prompts):
    history = training.train(options_for(tmp_path, prompts, minutes=0.01, epochs=1e9))
    assert history.acceptance[-1][0] == len(history.losses) and weights(tmp_path)


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(tmp_path, prompts, monkeypatch):
    step, kept = Loop._step, {}

    def blowing_up(loop, number, rate):
        if number == 7:
            kept.update(snapshot(tmp_path))
        return step(loop, number, 1e36 if number == 7 else rate)

    monkeypatch.setattr(Loop, "_step", blowing_up)
    with pytest.raises(DFlashError, match=r"stopped being finite.*step 5 is kept"):
        training.train(options_for(tmp_path, prompts, save_every=5))
    assert snapshot(tmp_path) == kept


def test_refusals_touch_nothing(run, trained, tmp_path, prompts, monkeypatch):
    output = shutil.copytree(trained[0] / "drafter", tmp_path / "drafter")
    for name, text in (("empty.jsonl", ""), ("bad.jsonl", '{"prompt": "a"}\n{oops\n{again')):
        (tmp_path / name).write_text(text)
    before = snapshot(tmp_path)

    def message(*flags):
        return run(
            "train",
            "--model",
            TARGET,
            "--output",
            output,
            "--max-new-tokens",
            24,
            "--prompts",
            prompts,
            *flags,
            status=1,
        ).stderr

    assert "empty.jsonl holds no prompts" in message(tmp_path / "empty.jsonl")
    assert "bad.jsonl, line 2" in message(tmp_path / "bad.jsonl")
    assert "leave no room" in message("--max-length", 30)
    assert "taps layer 9" in message("--taps", "1,9")
    assert "this run adds none" in message("--head-rank", 4)
    assert "not a drafter trained by this command" in message("--output", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "feature cache" in message() and "--features online" in message()
    assert snapshot(tmp_path) == before


def test_a_time_budget_needs_disk_only_for_the_answers_that_it_allows(tmp_path, prompts, monkeypatch):
    asked = []
    monkeypatch.setattr("dflash_trt.train.answers.require_space", lambda folder, needed, *_: asked.append(needed))
    training.train(options_for(tmp_path / "timed", prompts, answer_minutes=1e-6, epochs=0.1))
    timed = max(asked)
    training.train(options_for(tmp_path / "whole", prompts, epochs=0.1))
    assert 0 < timed < asked[-1] / 2


@pytest.mark.exhaustive
def test_two_processes_train_as_one_with_twice_the_batch(tmp_path, prompts):
    """With every anchor taken, so that the processes' batches weigh the same."""
    options = options_for(tmp_path / "one", prompts, anchors=64, batch_size=4, epochs=0.3)
    alone = training.train(options)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in (SMALL | {"anchors": 64, "batch_size": 2, "epochs": 0.3}).items()
    ]
    flags += [f"--model={TARGET}", f"--prompts={prompts}", f"--output={tmp_path / 'drafter'}"]
    command = ["--no-python", sys.executable, "-m", "dflash_trt", "train", *flags]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run([*launcher, *command], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "drafter" / "training.json").read_text())["losses"] == pytest.approx(
        alone.losses, rel=0.01
    )


def test_a_state_that_release_0_1_0_saved_resumes(tmp_path, prompts, monkeypatch):
    """It has the weights under other names, and the optimiser's moments in their order."""
    whole, broken = (options_for(tmp_path / name, prompts, save_every=4, epochs=0.4) for name in "ab")
    expected, step = training.train(whole), Loop._step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "_step", lambda loop, number, rate: step(loop, number, rate) if number < 5 else 1 / 0)
        training.train(broken)
    (path,) = (tmp_path / "b").rglob("state-*.pt")
    state = torch.load(path)
    weights, moments = state["weights"], state["optimizer"]["state"]
    today, before = (
        sorted((name for name in names if ".rope." not in name), key=lambda name: weights[name].dim() == 1)
        for names in (weights, sorted(weights))
    )
    state["optimizer"]["state"] = {before.index(name): moments[number] for number, name in enumerate(today)}
    state["weights"] = {
        name.replace(".self_attn.", ".").replace(".mlp.", "."): weights[name] for name in sorted(weights)
    }
    torch.save(state, path)
    assert training.train(broken).losses == expected.losses


def test_taking_the_loss_in_parts_changes_no_step(tmp_path, prompts, monkeypatch):
    whole = training.train(options_for(tmp_path / "a", prompts, epochs=0.3, distill=0.5, miss_weight=0.5))
    monkeypatch.setattr(objective, "LOGITS_AT_ONCE", 5000)
    monkeypatch.setattr(objective, "ROWS_AT_ONCE", 70)
    parts = training.train(options_for(tmp_path / "b", prompts, epochs=0.3, distill=0.5, miss_weight=0.5))
    assert parts.losses == pytest.approx(whole.losses, rel=1e-3)


def test_on_a_gpu_the_largest_step_is_tried_before_any_answering(tmp_path, prompts, monkeypatch):
    class Gpu(str):
        type = "gpu"

    def out_of_memory(trained, examples, rng):
        assert [len(example.choices) for example in examples] == [SMALL["max_new_tokens"]] * 4
        raise torch.OutOfMemoryError

    monkeypatch.setattr(training, "joined_group", lambda: nullcontext(Group(0, 1, Gpu("cpu"))))
    monkeypatch.setattr(
        training, "Teacher", lambda *given, real=training.Teacher: real(*given[:-1], torch.device("cpu"))
    )
    monkeypatch.setattr(budget, "measured_speed", lambda *_: 1e12)  # a GPU's trial takes a CPU over a minute
    monkeypatch.setattr(objective.Objective, "backward", out_of_memory)
    with pytest.raises(DFlashError, match=r"does not fit the GPU.*--anchors"):
        training.train(options_for(tmp_path, prompts))
    assert not list(tmp_path.iterdir())


def test_a_drafter_for_a_hybrid_target_trains_and_drafts(tmp_path, prompts):
    pair = copy_pair(HYBRID, tmp_path)
    shutil.rmtree(pair / "drafter")
    training.train(TrainOptions(str(pair / "target"), (str(prompts),), pair / "drafter", **SMALL))
    row = recorded(HYBRID)[0]
    result = Driver(torch_models(pair)).answer(row["prompt_ids"], limit=48)
    assert result.token_ids == row["token_ids"] and max(result.rounds) > 1


@pytest.mark.parametrize(("kind", "weighting"), [("dflash", "dpace"), ("dflash2", "decay"), ("dspark", "decay")])
@pytest.mark.exhaustive(but=["dflash2-decay"])
def test_each_kind_learns_and_decodes_as_it_was_measured(tmp_path, prompts, monkeypatch, kind, weighting):
    """The runtime's rounds on the held-out prompts must be those that training worked out from the answers."""
    held_out, real = [], objective.Objective.acceptance_length
    monkeypatch.setattr(
        objective.Objective, "acceptance_length", lambda s, examples: held_out.append(examples) or real(s, examples)
    )
    shutil.copytree(TARGET, tmp_path / "target")
    history = training.train(options_for(tmp_path, prompts, kind=kind, weighting=weighting, epochs=6))
    driver = Driver(torch_models(tmp_path))
    answers = [driver.answer(e.tokens[: e.prompt_length].tolist(), limit=len(e.choices)) for e in held_out[-1]]
    assert driver.decoder.drafter.settings.kind == kind and history.acceptance[-1][1] > 1.2
    assert sum(a.acceptance_length for a in answers) / len(answers) == pytest.approx(
        history.acceptance[-1][1], rel=0.05
    )
    if kind == "dflash2":
        prompt = answers[0].prompt_ids
        assert authors_run(tmp_path, prompt, 24)[1][:4] == answers[0].rounds[:4]


@pytest.mark.parametrize(
    ("kind", "table"),
    [("dspark", "markov_head.markov_w2.weight"), ("dflash2", "candidate_selector.successor_codebook.weight")],
)
def test_only_tokens_that_are_always_in_the_loss_learn_a_bias(tmp_path, prompts, kind, table):
    """The others are there only when they are right. They would gain at every step, and crowd out the common ones."""
    training.train(options_for(tmp_path, prompts, kind=kind, loss_vocab=8))
    assert int(weights(tmp_path)[table].any(dim=1).sum()) == 8


@pytest.mark.parametrize(("kind", "added"), [("dspark", "markov_head"), ("dflash2", "layers.0.mlp_conv")])
def test_a_dflash_drafter_is_continued_as_another_kind(trained, tmp_path, prompts, kind, added):
    options = options_for(tmp_path, prompts, init=str(trained[0] / "drafter"), kind=kind, learning_rate=1e-9)
    assert training.train(options).acceptance[-1][1] == pytest.approx(trained[1].acceptance[-1][1], rel=0.05)
    assert any(name.startswith(added) for name in weights(tmp_path))


@pytest.mark.parametrize(
    ("kind", "table"),
    [("dspark", "markov_head.markov_w2.weight"), ("dflash2", "candidate_selector.successor_codebook.weight")],
)
def test_the_head_gets_the_rank_that_was_asked_for(trained, tmp_path, prompts, kind, table):
    training.train(options_for(tmp_path, prompts, init=str(trained[0] / "drafter"), kind=kind, head_rank=3))
    assert weights(tmp_path)[table].shape[1] == 3


def test_bfloat16_learns_as_float32_does(tmp_path, prompts):
    exact, rounded = (
        training.train(options_for(tmp_path / dtype, prompts, kind="dflash2", dtype=dtype)).losses
        for dtype in ("float32", "bfloat16")
    )
    assert rounded != exact and sum(rounded) == pytest.approx(sum(exact), rel=0.05)


def test_a_state_keeps_the_name_that_releases_gave_it(tmp_path, prompts):
    first, second = options_for(tmp_path, prompts), options_for(tmp_path, prompts, kind="dspark")
    assert first.identity() == first and second.identity() == (second, ("dspark", "decay", False))
    others = [dataclasses.replace(second, **change) for change in ({}, {"dtype": "bfloat16"}, {"head_rank": 3})]
    assert len({str(options.identity()) for options in others}) == 3


def test_dpace_weighs_a_draft_by_what_it_and_the_later_ones_add():
    scorer = SimpleNamespace(options=SimpleNamespace(weighting="dpace"), tables={}, candidate_head=CandidateHead())
    scorer.drafter = SimpleNamespace(settings=SimpleNamespace(finished_logits=lambda logits: logits))
    chances = torch.tensor([0.8, 0.5, 0.2])
    logits, labels = torch.stack([chances, 1 - chances], dim=-1).log()[None], torch.zeros(1, 3, 1, dtype=torch.long)
    loss, total = objective.Objective._loss(scorer, torch.eye(2), None, logits, None, labels, 1, torch.ones(1, 3))
    reached = torch.tensor([0.9, 0.9 * 0.75, 0.9 * 0.75 * 0.6])
    by_hand = torch.stack([reached.sum(), reached[1:].sum(), reached[2]])
    assert float(loss) == pytest.approx(float(-(by_hand * chances.log()).sum())) and total == 1


def test_a_batchs_cache_is_freed_without_waiting_for_a_collection(monkeypatch):
    teacher, states = new_teacher(), []

    def new_state(*arguments, real=TorchBackend.new_state):
        states.append(weakref.ref(state := real(*arguments)))
        return state

    monkeypatch.setattr(TorchBackend, "new_state", new_state)
    gc.disable()
    try:
        teacher.answer([[1, 2, 3], [4, 5]], 9, (), True)
        teacher.read([1, 2, 3], [4, 5], True)
        assert [state() for state in states] == [None, None]
    finally:
        gc.enable()


def test_overlapped_rounds_give_the_same_examples_when_time_is_up(monkeypatch):
    teacher, prompts = new_teacher(), [[1, 2, number] for number in range(8)]
    expected = teacher.answer(prompts, 12, (), True)
    monkeypatch.setattr("dflash_trt.runtime.scheduler.is_gpu", lambda device: True)
    for found, example in zip(teacher.answer(prompts, 12, (), True, lambda: False), expected, strict=True):
        torch.testing.assert_close(vars(found), vars(example))


def test_prompts_with_pictures_are_refused_for_what_they_are(tmp_path):
    (path := tmp_path / "pictures.jsonl").write_text(
        json.dumps({"messages": recorded("qwen3_5-vision")[0]["messages"]})
    )
    with pytest.raises(DFlashError, match="trained on text"):
        training.train(options_for(tmp_path, path))


def test_recorded_answers_teach_what_fresh_ones_do(tmp_path, monkeypatch):
    rows = [{"prompt_ids": row["prompt_ids"], "answer": "abc" * 9} for row in recorded("qwen3")]
    (path := tmp_path / "answered.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(Teacher, "answer", None)
    training.train(options_for(tmp_path, path, use_answers=True))
    monkeypatch.undo()
    example = StoredExamples.shuffled(list(tmp_path.glob("drafter.cache/*/*.safetensors")))[0]
    assert example.tokens[example.prompt_length :].tolist() == example.choices[:, 0].tolist()
    assert torch_models(REFERENCE / "qwen3").tokenizer.decode(example.choices[:, 0].tolist()) == "abc" * 8

    teacher = new_teacher()
    (fresh,) = teacher.answer([[1, 2, 3]], 9, (), True)
    torch.testing.assert_close(
        vars(teacher.read([1, 2, 3], fresh.tokens[3:].tolist(), True)), vars(fresh), atol=0.07, rtol=0.01
    )

    path.write_text(json.dumps(rows[0]) + '\n{"prompt": "Hi"}\n{"prompt": "Yo"}')
    with pytest.raises(DFlashError, match="line 2 has no answer"):
        training.train(options_for(tmp_path, path, use_answers=True))


def test_sizes_follow_the_time_but_not_against_a_flag(tmp_path):
    target, options = manifest_of(qwen3("8B")).target, TrainOptions("", (), tmp_path, minutes=7 * 24 * 60)
    assert budget.sized_for_the_time(options, (), target, 8 * 4e14) == options
    short = budget.sized_for_the_time(dataclasses.replace(options, minutes=6), ["anchors"], target, 1e11)
    assert (short.layers, short.max_new_tokens, short.anchors) == (1, 64, 512)


def test_a_useless_drafter_is_called_so(tmp_path, prompts, caplog):
    training.train(options_for(tmp_path, prompts, learning_rate=1e-9))
    assert "will not speed anything up" in caplog.text and "--init" in caplog.text


def test_a_finished_run_keeps_the_users_edits_and_new_first_weights_start_a_new_one(tmp_path, prompts):
    start = shutil.copytree(REFERENCE / "qwen3" / "drafter", tmp_path / "start")
    options = options_for(tmp_path, prompts, init=str(start), epochs=0.1)
    first = training.train(options)
    (card := options.output / "README.md").write_text("Mine.")
    edit_json(options.output, license="mit")
    edited = snapshot(options.output)
    assert training.train(options).losses == first.losses and snapshot(options.output) == edited
    edit_tensors(start, lambda tensors: tensors["fc.weight"].neg_())
    assert training.train(options).losses[0] != first.losses[0] and card.read_text() == "Mine."

    for pattern in ("state-*.pt", "*.safetensors"):
        path = next(tmp_path.glob(f"drafter.cache/*/{pattern}"))
        path.write_bytes(path.read_bytes()[:-999])
        with pytest.raises(DFlashError, match=f"{path.name} is cut off.*Delete it"):
            training.train(options)
        path.unlink()


def test_a_disk_that_fills_up_under_the_state_is_named(tmp_path, prompts, monkeypatch):
    save = torch.save
    with Path("/dev/full").open("wb", buffering=0) as full:
        monkeypatch.setattr(torch, "save", lambda state, _: save(state, full))
        with pytest.raises(DFlashError, match=r"disk filled up while writing .*state-"):
            training.train(options_for(tmp_path, prompts, epochs=0.05))


def test_stored_examples_keep_no_file_mapped(trained):
    files = list(trained[0].glob("drafter.cache/*/*.safetensors"))
    examples = StoredExamples.shuffled(files * 3)
    assert sum(len(example.choices) for example in examples) == examples.answer_tokens
    assert all(len(example.features) == len(example.tokens) - 1 for example in examples)
    gc.collect()
    assert files[0].name not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("is_given", [False, True])
def test_only_its_owner_can_read_the_cache(tmp_path, prompts, is_given):
    cache = tmp_path / "drafter.cache"
    options = options_for(tmp_path, prompts, max_new_tokens=4, epochs=0.01, cache_dir=cache if is_given else None)

    def open_after_a_run():
        training.train(options)
        return {path for path in (cache, *cache.iterdir()) if path.is_dir() and path.stat().st_mode & 0o077}

    assert not open_after_a_run()
    for name in ("0123456789abcdef", "notes"):  # another target's answers, and a folder of the user's
        (cache / name).mkdir()
    for path in (cache, *cache.iterdir()):  # as earlier releases left them
        path.chmod(0o755)
    assert open_after_a_run() == {cache / "notes", *[cache] * is_given}


@pytest.mark.parametrize("loss_vocab", [None, 32])
def test_a_continued_drafter_keeps_its_shortlist(tmp_path, loss_vocab):
    start, listed = copy_pair("qwen3", tmp_path) / "drafter", list(range(271, -1, -1))
    (start / "shortlist.json").write_text(json.dumps({"token_ids": listed}))
    (few := tmp_path / "few.txt").write_text("aaaaaaaaaaaaaaaa\naaaaaaaaaaaaaaab\n")
    training.train(options_for(tmp_path, few, init=str(start), max_new_tokens=4, loss_vocab=loss_vocab))
    kept = json.loads((tmp_path / "drafter" / "shortlist.json").read_text())["token_ids"]
    assert sorted(kept) == sorted(listed) and kept[0] == ord("a") - ord("!")


def test_the_cards_command_runs_as_written(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipped = REFERENCE / "qwen3" / "drafter"
    for module in ("checkpoints.known", "train.card"):
        monkeypatch.setattr(f"dflash_trt.{module}.SHIPPED_DRAFTER", shipped, raising=False)
    (copy_pair("qwen3", tmp_path) / "few.txt").write_text("a\nb\n")
    inputs = ("--model", "qwen3/target", "--prompts", "qwen3/few.txt", "--init", shipped)
    run("train", *inputs, "--output", "runs/first", "--max-new-tokens", 4, "--epochs", 1)
    command = (tmp_path / "runs/first/README.md").read_text().splitlines()[-1]
    shutil.rmtree("runs")
    run(*shlex.split(command)[1:])
    assert (tmp_path / "runs/first/model.safetensors").exists() and str(shipped.parent) not in command
