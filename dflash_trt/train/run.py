"""A whole training run: prompts, the target's answers, the loop, and the checkpoint it leaves."""

import dataclasses
import logging
import math
import random
import time
from collections.abc import Collection
from pathlib import Path

import torch

from dflash_trt.base.device import default_dtype, find_gpu, is_gpu
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import fingerprint, write_json
from dflash_trt.base.progress import log, progress_bar
from dflash_trt.base.staging import carry_over, remove_abandoned, require_replaceable, require_space, staged_folder
from dflash_trt.checkpoints.checkpoint import SHORTLIST, TRAINING_RECORD, Checkpoint
from dflash_trt.checkpoints.config import Config, drafter_for, target_settings
from dflash_trt.checkpoints.known import named_drafter
from dflash_trt.checkpoints.weights import TargetWeights
from dflash_trt.export.pair import SHORTLIST_SIZE
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.pictures import pictures_in
from dflash_trt.text.prompt_files import read_prompts
from dflash_trt.text.prompts import Entry, SkippedRows
from dflash_trt.text.tokenizer import Tokenizer
from dflash_trt.train import budget, student
from dflash_trt.train.answers import Answers, AnswerStore, StoredExamples, make_private, seconds_taken
from dflash_trt.train.card import DataSummary, is_published, keep_edited_card, write_card
from dflash_trt.train.group import Group, joined_group
from dflash_trt.train.loop import History, Loop, forget_state_of_other_weights, try_the_largest_step
from dflash_trt.train.objective import Objective, commonest_tokens, feature_scale
from dflash_trt.train.options import TrainOptions
from dflash_trt.train.recorded import recorded_answer
from dflash_trt.train.teacher import Teacher

FINISHING_SHARE = 0.04  # of --minutes, left for the last evaluation and checkpoint
MAX_HELD_OUT = 32


def train(options: TrainOptions, given: Collection[str] = (), started: float | None = None) -> History:
    """Train a drafter. With `minutes`, options that are not `given` may change, and time counts from `started`."""
    started = time.monotonic() if started is None else started
    remove_abandoned(options.output.resolve().parent)
    require_replaceable(
        options.output, (options.output / TRAINING_RECORD).is_file(), "a drafter trained by this command"
    )
    if options.cache_dir and options.cache_dir.resolve().is_relative_to(options.output.resolve()):
        raise DFlashError("--cache-dir lies in --output, which each checkpoint replaces. Put it elsewhere.")
    entries = [
        entry for path in options.prompts for entry in read_prompts(path, options.prompts_format, skip_bad_rows=True)
    ]
    with joined_group() as group:
        if not group.leads:
            log.setLevel(logging.WARNING)
        return _train(options, entries, group, given, started)


def _train(
    options: TrainOptions, entries: list[Entry], group: Group, given: Collection[str], started: float
) -> History:
    checkpoint = Checkpoint(options.model, options.revision)
    target = target_settings(checkpoint.config)
    tokenizer = checkpoint.tokenizer(target.vocab_size)
    has_bfloat16 = default_dtype(find_gpu()) == "bfloat16"
    dtype = getattr(torch, options.dtype or ("bfloat16" if has_bfloat16 else "float32"))
    output = options.output.resolve()
    cache = options.cache_dir or output.with_name(f"{output.name}.cache")
    speed = budget.recorded_speed(record := cache / "speed.json")
    # Release 0.1.0 measured nothing and chose no sizes. New ones would orphan the answers and the state that it left.
    if speed is None and not any(cache.glob("*/*.safetensors")):
        speed = group.mean(budget.measured_speed(group.device, dtype))
    if options.minutes and speed:
        options = budget.sized_for_the_time(options, given, target, speed * group.size)
        if len(entries) > (most := budget.most_prompts(options, target, speed * group.size)):
            log.info("There is no time for all %d prompts, so %d are drawn from them.", len(entries), most)
            entries = random.Random(0).sample(entries, most)

    start = Checkpoint(init) if (init := named_drafter(options.init)) else None
    config = (
        student.continued_config(start, target, options) if start else student.new_config(target, options, tokenizer)
    )
    config["trained_with_thinking"] = None if options.raw else options.thinking
    settings = drafter_for(target, Config(config, "The drafter's options"))
    stop_ids = checkpoint.stop_token_ids(tokenizer)
    prompts, answers = _encode(entries, tokenizer, options, min(options.max_length, target.max_positions), stop_ids)

    teacher = Teacher(TargetWeights(checkpoint, target), target, settings.taps, dtype, group.device)
    if is_gpu(group.device):
        _try_memory(settings, teacher, options, max(map(len, prompts)))
    store = AnswerStore(
        cache / _identity(checkpoint), teacher, stop_ids, options.max_new_tokens, options.features == "disk", answers
    )
    for folder in (cache, store.folder):
        remove_abandoned(folder)
    setting_up = time.monotonic() - started
    seconds = budget.answer_seconds(options)
    batches = store.batches(prompts, seconds, (speed or math.inf) / (2 * budget.weights_for_a_token(target)))
    store.check_space(batches[:1] if seconds < math.inf else batches)
    _keep_others_out(cache, store.folder, is_given=options.cache_dir is not None)
    if speed and group.leads:
        budget.record_speed(record, speed)
    files, examples = _answers(store, batches, seconds, group)
    answered = time.monotonic()

    held = max(1, min(MAX_HELD_OUT, len(examples) // 10))
    held_out, examples = list(examples[:held]), examples[held:]
    # Export takes the drafter's window from this. What an earlier training has taught it is not lost.
    config["trained_length"] = max(examples.median_length, settings.usual_window if start else 0)
    scale = feature_scale(examples[:64], teacher)
    inherited = student.continued_shortlist(start, target.vocab_size) if start else []
    # The new answers' tokens come first, since export takes only the beginning of the list.
    common = list(dict.fromkeys([*commonest_tokens(examples, target.vocab_size).tolist(), *inherited]))
    has_shortlist = bool(options.loss_vocab or inherited)
    if start:
        drafter = student.continued_drafter(start, settings, scale)
    else:
        drafter = student.new_drafter(settings, teacher.embedding, options.seed)
    require_space(cache, 24 * sum(weight.numel() for weight in drafter.parameters()), "the training state")
    shortlist = torch.tensor(common[: options.loss_vocab]) if options.loss_vocab else None
    objective = Objective(drafter.to(group.device), teacher, options, scale, shortlist)
    if start:
        objective.tables.update(student.continued_tables(start, target.vocab_size, group.device))

    answer_seconds = sum(map(seconds_taken, files)) / group.size
    data = DataSummary(
        checkpoint.name, checkpoint.revision, len(examples), examples.answer_tokens, held, answer_seconds
    )

    def publish(history: History) -> None:
        if is_published(output, history):
            return
        with staged_folder(output) as folder:
            student.write_checkpoint(folder, drafter, dict(objective.tables), objective.feature_scale, config)
            write_card(folder, settings, options, data, history)
            keep_edited_card(output, folder)
            if has_shortlist:
                write_json(folder / SHORTLIST, {"token_ids": common}, indent=None)
            carry_over(output, folder, ours=[SHORTLIST])

    # A state belongs to one run. With other options, training starts anew on the same answers.
    run = dataclasses.replace(options, prompts=(), cache_dir=None, output=output, save_every=0)
    state_path = store.folder / f"state-{fingerprint(run.identity(), [path.name for path in files], group.size)}.pt"
    if start and start.folder.resolve() != output and group.leads:
        forget_state_of_other_weights(state_path, start.weight_files)
    group.wait()
    total = 60 * (options.minutes or math.inf)
    spent = group.mean(setting_up + answer_seconds + time.monotonic() - answered)
    seconds = max((1 - FINISHING_SHARE) * total - spent, total / 10) if options.minutes else total
    history = Loop(objective, examples, held_out, group, state_path).run(seconds, publish)
    if group.leads:
        needed = budget.break_even(target, settings, SHORTLIST_SIZE if has_shortlist else None)
        _judge(history.acceptance[-1][1], needed, data)
    return history


def _keep_others_out(cache: Path, answers: Path, is_given: bool) -> None:
    """Close the cache's folders to other users, with those of other targets, which an earlier release left open."""
    if not (is_given and cache.exists()):  # a folder that the user made may have other uses
        make_private(cache)
    for folder in {answers, *filter(Path.is_dir, cache.glob("[0-9a-f]" * len(answers.name)))}:
        make_private(folder)


def _judge(acceptance: float, needed: float, data: DataSummary) -> None:
    if acceptance < needed:
        log.warning(
            "This drafter will not speed anything up: it gets %.2f tokens a round, and needs about %.2f to pay for "
            "itself. It learnt from %d answers. Give it more --minutes and more prompts, of the kind that you will "
            "serve, or start from a released drafter with --init. Until then, export with no --draft, and lookup "
            "will do the drafting.",
            *(acceptance, needed, data.answers),
        )


def _try_memory(settings: DrafterSettings, teacher: Teacher, options: TrainOptions, prompt_length: int) -> None:
    log.info("Trying a step of the largest size.")
    drafter = student.new_drafter(settings, teacher.embedding, options.seed).to(teacher.device)
    shortlist = torch.arange(min(options.loss_vocab, settings.vocab_size)) if options.loss_vocab else None
    try_the_largest_step(Objective(drafter, teacher, options, torch.ones(settings.tap_width), shortlist), prompt_length)


def _identity(checkpoint: Checkpoint) -> str:
    """Give a fingerprint that changes when the target does, so that its old answers are not reused."""
    files = checkpoint.weight_files
    return fingerprint(checkpoint.revision or [(p.resolve(), p.stat().st_size, p.stat().st_mtime_ns) for p in files])


def _encode(
    entries: list[Entry], tokenizer: Tokenizer, options: TrainOptions, max_length: int, stop_ids: tuple[int, ...]
) -> tuple[list[list[int]], Answers | None]:
    """Tokenise the prompts, and with `use_answers` each one's answer."""
    template, skipped = {"enable_thinking": options.thinking}, SkippedRows()
    chat = ChatModel(tokenizer)
    distinct: Answers = {}  # a repeat could end up on both sides of the split
    for entry in progress_bar("Tokenising", len(entries), iterable=entries, unit="prompt", leave=False):
        with skipped.catching():
            if pictures_in(entry.prompt):
                raise DFlashError(f"{entry.origin} has a picture, and drafters are trained on text. Leave it out.")
            prompt = chat.encode_entry(entry, options.raw, template)
            answer = recorded_answer(entry, prompt, chat, stop_ids, template) if options.use_answers else []
            distinct[tuple(prompt)] = answer[: options.max_new_tokens]
    skipped.report(len(distinct))
    prompts = [list(ids) for ids in distinct if len(ids) + options.max_new_tokens <= max_length]
    reason = f"leave no room for {options.max_new_tokens} new tokens within {max_length}"
    if not prompts:
        raise DFlashError(f"All the prompts {reason}. Lower --max-new-tokens or raise --max-length.")
    if len(prompts) < len(distinct):
        log.warning("Skipping %d prompts that %s.", len(distinct) - len(prompts), reason)
    return prompts, distinct if options.use_answers else None


def _answers(
    store: AnswerStore, batches: list[list[list[int]]], seconds: float, group: Group
) -> tuple[list[Path], StoredExamples]:
    """Have the target answer, and give the files and their examples, shuffled."""
    assigned = batches[group.rank :: group.size]
    if assigned and seconds < math.inf:  # a first batch shows how many the time allows
        store.check_space(batches[: group.size * math.ceil(seconds / store.answer(assigned[0], seconds))])
    store.fill(assigned, seconds)
    group.wait()
    files = [path for path in map(store.path, batches) if path.exists()]
    examples = StoredExamples.shuffled(files)
    if len(examples) < 2:
        raise DFlashError("Training needs two different prompts with answers of two tokens or more. Add prompts.")
    return files, examples
