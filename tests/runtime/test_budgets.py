"""What a GPU would have to do at Qwen3-8B's size, counted on the meta device. A host read there raises an error."""

import json
import random
import re
from copy import copy
from types import SimpleNamespace

import pytest
import torch

from dflash_trt import DFlashError, Options, build_engines, load
from dflash_trt.backends.runner import GraphRunner
from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.bench.crowd import Crowd, Traffic
from dflash_trt.bench.floors import random_models
from dflash_trt.bench.sizes import QWEN_27B, manifest_of, qwen3, with_drafter
from dflash_trt.bench.synthetic import RandomWeights
from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.checkpoints.config import Config
from dflash_trt.decode.plan import Plan
from dflash_trt.decode.prefill import Chunk
from dflash_trt.decode.warm_up import (
    capture_every_round,
    capture_short_prefills,
    run_the_largest_chunks,
    run_the_largest_round,
)
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.ops.autotune import KernelChoice
from dflash_trt.ops.operation import TRITON
from dflash_trt.ops.sampling.sampling import EVERYTHING, SamplingFeatures
from dflash_trt.policy.choice import Fixed
from dflash_trt.runtime.loading import Models
from dflash_trt.runtime.placement import Reuse
from dflash_trt.runtime.scheduler import Scheduler
from dflash_trt.runtime.sizing import plan as memory
from dflash_trt.runtime.sizing.summary import planned_manifest
from dflash_trt.train.loop import try_the_largest_step
from dflash_trt.train.objective import Objective
from dflash_trt.train.options import TrainOptions
from dflash_trt.train.teacher import Teacher
from tests.support.driving import Driver
from tests.support.pairs import DSPINE, REFERENCE, ROOT, models_of, recorded
from tests.support.rehearsal import few_layers
from tests.support.stand_ins import cuda, tensorrt
from tests.support.stand_ins.card import Card, Ledger

META, MANIFEST = torch.device("meta"), manifest_of(qwen3("8B"))
CHAIN, TREE = Plan(16), Plan(32, branching=True)


@pytest.fixture
def measure(monkeypatch):
    """Gives a function that meters some work on a decoder, with every kernel taken to have passed its trial."""
    pytest.importorskip("triton")
    monkeypatch.setattr("dflash_trt.backends.base.choose_kernel", lambda *_: KernelChoice(TRITON, ""))
    card = Card(80 * 10**9)
    card.install(monkeypatch)

    def measured(slots, work, lookup=False, manifest=MANIFEST):
        limits = Limits.from_args(manifest.target, LimitArgs(4096, slots)).on_gpu()
        readers = {graph: RandomWeights(manifest, graph, META) for graph in manifest.graphs}
        with Ledger(card):
            backend = TorchBackend(manifest, readers, limits, META, cuda_graphs=False)
        shapes = manifest.drafter.candidate_head().table_shapes()
        tables = {name: torch.empty(shape, dtype=backend.dtype, device=META) for name, shape in shapes.items()}
        tables["embedding"] = readers["head"]("lm_head.weight")
        decoder = Models(backend, tables, None, limits).decoder(lookup=lookup)
        card.launches = card.peak = card.host_reads = 0
        held = card.used
        with torch.no_grad(), Ledger(card):
            work(decoder)
        assert card.host_reads == 0
        card.peak -= held
        return copy(card)

    return measured


def one_round(plan, features, slots=1):
    return lambda decoder: decoder.launch(plan, features, slots, 4000)


def test_trees_and_sampling_add_few_launches_and_no_host_read(measure):
    chain = measure(1, one_round(CHAIN, SamplingFeatures())).launches
    tree, top_p = (
        measure(1, one_round(*kind)).launches - chain
        for kind in ((TREE, SamplingFeatures()), (CHAIN, SamplingFeatures(True, True)))
    )
    print(f"A chain has {chain} launches, a tree {tree} more and top-p {top_p} more")
    assert 0 < tree <= 30 and 0 < top_p <= 30


def test_lookup_adds_at_most_10_launches_and_no_host_read(measure):
    def with_lookup(decoder):
        decoder.set_match_chances({0: [0.5] * 17})
        decoder.launch(Plan(32, branching=True, lookup=True), SamplingFeatures(), 1, 4000)

    added = measure(1, with_lookup, lookup=True).launches - measure(1, one_round(TREE, SamplingFeatures())).launches
    print(f"Lookup adds {added} launches")
    assert 0 < added <= 10


@pytest.mark.parametrize("source", ["DSpine", "MTP"])
def test_a_round_of_the_27b_with_the_newer_sources_reads_nothing_before_its_outcome(measure, source):
    target, _ = few_layers(QWEN_27B)
    spine = json.loads((REFERENCE / DSPINE / "drafter" / "config.json").read_text())["dflash_config"]
    spine |= {"selected_prefix_code_bridge": {"code_size": 1024, "rank": 512}, "selected_prefix_feature_layers": [1]}
    drafter = with_drafter(target, num_hidden_layers=1, dflash_config=spine)[1]
    manifest = planned_manifest(Config(target, "It"), Config(drafter, "It") if source == "DSpine" else "mtp")
    assert type(manifest.drafter).__name__.lower() == source.lower()
    for plan in (Plan(4), Plan(16, branching=True)):
        meter = measure(1, one_round(plan, SamplingFeatures(True, True)), manifest=manifest)
        print(f"{plan} has {meter.launches} launches")
        assert meter.host_reads == 0 < meter.launches


def test_32_slots_with_every_option_need_under_2_gb_of_temporaries(measure):
    meter = measure(32, one_round(TREE, EVERYTHING, 32))
    assert meter.peak < min(2e9, memory.Footprint.of(MANIFEST).plan(Limits(4096, 32).on_gpu()).scratch_bytes)


def test_a_chunk_of_a_prompt_reads_nothing_on_the_host_and_runs_few_of_the_drafters_weights(measure):
    assert measure(1, lambda decoder: decoder.prefill({0: Chunk(0, [0] * 1024)})).launches
    counts = MANIFEST.weight_counts()
    assert counts["context"] < counts["drafter"] / 8


def test_among_32_requests_an_arrival_costs_the_host_few_launches_and_no_round_waits_for_it(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("dflash_trt.backends.base.choose_kernel", lambda *_: KernelChoice(TRITON, ""))
    (card := Card(80 * 10**9, sm=90)).install(monkeypatch)
    limits = Limits.from_args(MANIFEST.target, LimitArgs(40960, 32, 81920)).on_gpu()
    with Ledger(card), (models := random_models(MANIFEST, limits, META)).backend.active():
        decoder = models.decoder(lookup=True)
        capture_short_prefills(decoder, 4096)
        scheduler, waits = Scheduler(decoder, Fixed(CHAIN), Reuse(), 32), []
        crowd = Crowd(scheduler, Traffic(answer_tokens=400))
        crowd.run(30)
        monkeypatch.setattr(Card, "read", lambda _: pytest.fail("the host waits for all that is queued"))
        monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda _: waits.append(len(scheduler.flights)))
        launches, arrivals = [], []
        for _ in range(40):
            before = card.launches - card.replayed, crowd.arrivals
            crowd.run(1)
            launches.append(card.launches - card.replayed - before[0])
            arrivals.append(crowd.arrivals - before[1])
    each = (sum(launches) - len(launches) * min(launches)) / sum(arrivals)  # with the pages that its answer adds
    print(f"A round has {min(launches)} launches, and an arrival {each:.1f}")
    assert sum(arrivals) > 10 and min(launches) <= 8 and each < 30
    assert len(waits) > 40 and min(waits) >= 1  # something newer is queued whenever the host waits


def test_the_drafter_projects_the_taps_of_all_slots_in_one_product(measure):
    with torch.profiler.profile(record_shapes=True) as profile:
        measure(32, one_round(CHAIN, SamplingFeatures(), 32))
    wide = [
        event for event in profile.events() if event.input_shapes and MANIFEST.tap_width in event.input_shapes[0][-1:]
    ]
    assert {event.name for event in wide} & {"aten::mm", "aten::bmm"} == {"aten::mm"}


def test_a_default_training_step_needs_under_60_gb(tmp_path, monkeypatch):
    """With the teacher's weights. Autocast does nothing here, so activations are float32 and this is an upper bound."""
    target, table = MANIFEST.module("target"), MANIFEST.module("head").lm_head.weight

    class Weights:
        ngram_shards = None
        embedding = head = staticmethod(lambda: table)
        __call__ = staticmethod(target.get_parameter)

    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    # FlexAttention keeps no scores.
    monkeypatch.setattr("dflash_trt.train.blocks._attention", lambda *_: lambda q, k, v: q + (k + v).sum())
    meter = Card(10**12)
    meter.install(monkeypatch)
    monkeypatch.setattr("dflash_trt.backends.base.choose_kernel", lambda *_: KernelChoice(TRITON, ""))
    teacher = Teacher(Weights(), MANIFEST.target, MANIFEST.drafter.taps, torch.bfloat16, META)
    with Ledger(meter):
        with META:
            drafter = Drafter(MANIFEST.drafter)
        options = TrainOptions("", (), tmp_path, batch_size=2)  # examples of this size go one at a time, however many
        try_the_largest_step(Objective(drafter, teacher, options, torch.ones(drafter.settings.tap_width), None), 2048)
    needed = meter.peak + sum(weight.nbytes for weight in (*target.parameters(), table, table))
    print(f"{needed / 1e9:.1f} GB")
    assert 30e9 < needed < 60e9


def test_after_start_up_200_mixed_requests_cause_no_capture_and_no_new_context(own_bundle, monkeypatch):
    tensorrt.install(monkeypatch)
    monkeypatch.setattr("dflash_trt.verify.checks.check_engines", lambda *_: None)
    folder, rng = own_bundle("window"), random.Random(0)
    build_engines(folder, kv_inject="native", max_num_seqs=3)
    models = models_of(folder, "tensorrt", max_num_seqs=3)
    cuda.enable_graphs(monkeypatch, models.backend)
    extras = [{}, {}, {"temperature": 1}, {"temperature": 0.7, "top_p": 0.9}, {"presence_penalty": 1}, {"logprobs": 2}]
    with models.start(serving=True) as engine:
        before = cuda.Graph.captures, tensorrt.IExecutionContext._made, cuda.Graph.replays
        streams = [
            engine.stream(
                rng.choices(range(256), k=rng.choice([1, 9, 40, 300, 508])),
                Options(max_new_tokens=rng.randint(1, 6), **rng.choice(extras)),
            )
            for _ in range(200)
        ]
        assert all(stream.result().token_ids for stream in streams)
    assert (cuda.Graph.captures, tensorrt.IExecutionContext._made) == before[:2] and cuda.Graph.replays > before[
        2
    ] + 100


@pytest.mark.parametrize("length", [600, 4096, 9000, 40960])
def test_every_span_that_a_round_can_need_is_captured(length, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    runner = GraphRunner(
        "torch", {}, Limits(length, 1).largest(MANIFEST.depth), Limits(length, 1), META, cuda_graphs=True
    )
    runner.captures, launched = True, set()
    decoder = SimpleNamespace(backend=SimpleNamespace(runner=runner), slot_count=1, batch_for=int)

    def launch(plan, features, batch, held):
        launched.add((plan, runner.span_for(held + plan.rows)))
        return SimpleNamespace(outcomes=dict)

    decoder.launch = launch
    capture_every_round(decoder, [Plan(1), TREE], length)
    assert {(plan, runner.span_for(held + plan.rows)) for plan in (Plan(1), TREE) for held in range(length)} <= launched
    assert len(launched) <= 2 * 6


def test_the_largest_steps_at_start_up_leave_no_trace(exported):
    models, row = models_of(exported("window"), max_num_seqs=2), recorded("window")[0]
    driver = Driver(models)
    with models.backend.active():
        run_the_largest_round(driver.decoder, [TREE], models.limits.max_model_len)
        run_the_largest_chunks(driver.decoder, models.limits.max_model_len, at_every_span=True)
    assert driver.answer(row["prompt_ids"], limit=48).rounds[:9] == row["rounds"][:9]


@pytest.mark.parametrize(
    "path", sorted({*ROOT.glob("engines/*.toml")} - {*ROOT.glob("engines/*b.toml")}), ids=lambda path: path.stem
)
def test_presets_state_what_they_need(path):
    text = path.read_text()
    sizes = [int(re.search(rf"{flag} = (\d+)", text)[1]) for flag in ("max-model-len", "max-num-seqs")]
    limits = Limits.from_args(MANIFEST.target, LimitArgs(*sizes)).on_gpu()
    for size in ("4B", "8B"):
        footprint = memory.Footprint.of(manifest_of(qwen3(size)))
        run, build = footprint.plan(limits).total_bytes, footprint.build_bytes
        assert (
            f"Qwen3-{size} and its drafter: {run / 1e9:.1f} GB to run, and {build / 1e9:.0f} GB of host memory to build"
            in text
        )


@pytest.mark.parametrize("options", [{}, {"dtype": "float16", "quantize": "int4"}, {"name": "dflash2"}])
def test_the_plan_has_the_size_of_the_files(exported, options):
    manifest = Bundle.open(exported(**options)).manifest
    files = sum(file.size for name, file in manifest.files.items() if name.endswith((".weights", "tables.safetensors")))
    assert memory.Footprint.of(manifest).weights_bytes == pytest.approx(files, rel=0.04)


def test_too_little_memory_is_refused_before_loading_or_building(own_bundle, monkeypatch):
    cuda.replace_everywhere(monkeypatch, "host_memory", lambda: 1 << 18)
    folder = own_bundle()
    with pytest.raises(DFlashError, match=r"needs .* for weights.*this machine has"):
        load(folder)
    with pytest.raises(DFlashError, match=r"host memory.*--backend torch"):
        build_engines(folder, sm=89)
