"""The real code of `serve MODEL` at full size, on a stand-in card. Only files and NVIDIA's builder are left out."""

import json
import pickle
import shutil
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from dflash_trt import Options
from dflash_trt.backends import deployment
from dflash_trt.bench.floors import round_bytes
from dflash_trt.bench.sizes import QWEN_35B, with_drafter
from dflash_trt.bench.synthetic import RandomWeights, random_hashes
from dflash_trt.bundle.hashes import FileRecord
from dflash_trt.bundle.manifest import EXPECTED, GRAPH_SUFFIXES, TOKENIZER, Bundle
from dflash_trt.bundle.ngram_table import RowLayout
from dflash_trt.checkpoints.config import Config
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops import autotune
from dflash_trt.policy.choice import Fixed
from dflash_trt.runtime.sizing.summary import planned_manifest
from dflash_trt.text.pictures import Picture, PromptIds, Tile
from dflash_trt.verify.expected import LONG_CONTEXT, STEP_ROWS, stored_columns
from tests.support.pairs import REFERENCE
from tests.support.pictures import QWEN_PROCESSOR, encoded, noise, with_a_tower
from tests.support.stand_ins import meta_engines, tensorrt
from tests.support.stand_ins.card import Ledger
from tests.support.stand_ins.cuda import replace_everywhere

QWEN_397B = with_drafter(
    QWEN_35B[0]
    | {"hidden_size": 4096, "num_hidden_layers": 60, "num_attention_heads": 32, "linear_num_value_heads": 64}
    | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
    },
)
PROMPT_TOKENS = 12_000
TREE = Plan(16, branching=True, lookup=True)


def few_layers(configs, **changes):
    """One layer of attention after three recurrent ones, and a drafter of one layer with all its taps."""
    target, drafter = configs
    fewer = {"num_hidden_layers": 1, "layer_types": drafter["layer_types"][:1], "num_target_layers": 4}
    return target | {"num_hidden_layers": 4} | changes, drafter | fewer | {"target_layer_ids": [0, 1, 2, 3]}


def seeing(configs):
    return with_a_tower(configs[0]), configs[1]


def write_configs(configs, folder):
    """Gives the arguments that name the pair."""
    for name, config in zip(("target", "drafter"), configs, strict=True):
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    (folder / "target" / "preprocessor_config.json").write_text(json.dumps(QWEN_PROCESSOR))
    return [folder / "target", "--draft", folder / "drafter"]


def without_files(monkeypatch, configs, quantize, host_gigabytes=64):
    """Export writes only a tokenizer, and whatever else is read from the bundle has the right shape."""
    target = Config(configs[0], "target", QWEN_PROCESSOR if "vision_config" in configs[0] else None)
    manifest = planned_manifest(target, Config(configs[1], "drafter"), quantize=quantize)
    files = {graph + suffix: FileRecord(size=0, sha256="") for graph in manifest.graphs for suffix in GRAPH_SUFFIXES}

    def export(model, draft, output, **_):
        shutil.copytree(REFERENCE / "qwen3" / "target", output / TOKENIZER)
        return output

    monkeypatch.setattr("dflash_trt.startup.exporting.export_pair", export)
    monkeypatch.setattr(Bundle, "open", lambda folder: Bundle(folder, manifest.model_copy(update={"files": files})))
    monkeypatch.setattr(Bundle, "require_intact", lambda *_: None)
    monkeypatch.setattr(
        "dflash_trt.bundle.graphs.StoredWeights",
        lambda bundle, graph, device: RandomWeights(bundle.manifest, graph, device),
    )
    replace_everywhere(monkeypatch, "read_tensors", partial(_stored_tensors, manifest))
    monkeypatch.setattr(
        RowLayout, "mapped", lambda layout, _: torch.empty(layout.settings.rows, layout.words, dtype=torch.int32)
    )
    replace_everywhere(monkeypatch, "host_memory", lambda: host_gigabytes * 10**9)
    replace_everywhere(monkeypatch, "installed_flavours", list)


def _stored_tensors(manifest, path):
    target, rows = manifest.target, LONG_CONTEXT + STEP_ROWS
    if path.name != EXPECTED:
        shapes = manifest.drafter.candidate_head().table_shapes()
        shapes["embedding"] = (target.vocab_size, target.hidden_size)
        vocabulary = {"draft_vocabulary": torch.arange(rows)} if (rows := manifest.draft_vocab_size) else {}
        integers = vocabulary | (random_hashes(target.ngrams) if target.ngrams else {})
        return {name: torch.empty(shape, dtype=manifest.torch_dtype) for name, shape in shapes.items()} | integers
    columns = len(range(target.vocab_size)[stored_columns(target.vocab_size)])
    shapes = {"taps": (rows, manifest.tap_width), "hidden": (2, target.hidden_size), "logits": (rows, columns)}
    for prefix in ("draft", "long_draft"):
        shapes |= {
            f"{prefix}_hidden": (manifest.depth, target.hidden_size),
            f"{prefix}_logits": (manifest.depth, columns),
        }
    integers = {"tokens": torch.zeros(rows, dtype=torch.long)}
    if tower := target.tower:
        shapes |= {"patches": (64, 4, tower.patch_values), "features": (64, target.hidden_size)}
        integers["places"] = torch.zeros(64, 4, 4, dtype=torch.long)
    return {name: torch.zeros(shape) for name, shape in shapes.items()} | integers


def with_full_tensorrt(monkeypatch, card):
    """Its plugin is taken to be the fastest, so the engines are built, checked, dropped and opened again."""
    seconds = autotune.graph_seconds
    tensorrt.install(monkeypatch)
    meta_engines.install(monkeypatch, card)
    replace_everywhere(monkeypatch, "graph_seconds", seconds)
    monkeypatch.setattr("dflash_trt.startup.autotune.Tuner.is_undecided", lambda *_: False)


def as_the_first_rank(monkeypatch, card):
    """The others are left out. They hold the same shard of the target and nothing else."""

    def all_reduce(x):
        card.sums += 1
        card.launches += 1
        return x

    class Workers:
        tp_group = SimpleNamespace(rank=0, all_reduce=all_reduce, broadcast=lambda x: None)

        def __init__(self, orders, device):
            pickle.dumps(orders)

        def doing(self, call):
            return nullcontext(pickle.dumps(call))

        def __getattr__(self, name):
            return lambda *_: None

    monkeypatch.setattr(deployment, "Workers", Workers)


@contextmanager
def counting(monkeypatch, card, method):
    """Gives a list that collects the card's launches and reads so far, at each call of that method of the decoder."""
    counts, real = [], getattr(Decoder, method)
    with monkeypatch.context() as patch:
        patch.setattr(
            Decoder, method, lambda *given: (counts.append((card.launches, card.host_reads)), real(*given))[1]
        )
        yield counts


def rehearse(run, monkeypatch, card, arguments):
    """Start the server, answer an agent's first prompt with a side request and another turn, and give the counts."""
    found = {}

    def converse(service, *_):
        engine, scheduler = service.engine, service.engine._thread.scheduler
        captured, prompt = len(card.graphs), [token % 200 for token in range(PROMPT_TOKENS)]
        scheduler.policy = Fixed(TREE)
        with counting(monkeypatch, card, "prefill") as chunks, counting(monkeypatch, card, "launch") as rounds:
            first = engine.generate(prompt, Options(max_new_tokens=30, temperature=0.7, top_p=0.9, ignore_eos=True))
        engine.generate([7] * 17, Options(max_new_tokens=8, ignore_eos=True))
        later = engine.generate(prompt + first.token_ids[:-5] + [9] * 99, Options(max_new_tokens=8, ignore_eos=True))
        if tower := scheduler.decoder.backend.tower:
            tile = Tile(Picture(encoded(noise(0, (1920, 1080)))), 0, 300, *tower.written(1920, 1080))
            with counting(monkeypatch, card, "launch") as after:
                shown = PromptIds([7] * 300 + [8] * 2040 + [9] * 20, [tile])
                engine.generate(shown, Options(max_new_tokens=30, temperature=0.7, top_p=0.9, ignore_eos=True))
            assert scheduler.pictures.tower_runs == 1
            assert [b - a for a, b in zip(*after[2:4], strict=True)] == [
                b - a for a, b in zip(*rounds[2:4], strict=True)
            ]
        assert len(card.graphs) == captured and not scheduler.decoder.backend.runner.failed_stages
        found.update(
            backend=type(scheduler.decoder.backend).__name__,
            limits=scheduler.decoder.limits,
            chunks=len(chunks),
            launches=rounds[3][0] - rounds[2][0],
            host_reads=rounds[3][1] - rounds[2][1],
            sums=card.most_sums_in_a_step,
            graphs=captured,
            candidates={choice.candidate for choice in scheduler.decoder.backend.kernel_choices.values()},
            round_bytes=round_bytes(scheduler.decoder.backend, TREE, 1, 4000),
            plain_bytes=[round_bytes(scheduler.decoder.backend, PLAIN, 1, length) for length in (4000, 100_000)],
            reused=later.cached_tokens,
        )

    monkeypatch.setattr("dflash_trt.serve.server.run_server", converse)
    as_the_first_rank(monkeypatch, card)
    card.install(monkeypatch)
    with Ledger(card):
        run("serve", *arguments, "--port", 0)
    return found
