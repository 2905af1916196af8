"""The real code of `serve MODEL` at full size, on a stand-in card. Only files and NVIDIA's builder are left out.

An engine is taken to need what the torch backend does, which runs the same kernels as the plugin.
"""

import json
import pickle
import shutil
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from dflash_trt import Options
from dflash_trt.backends import choice
from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.bench.sizes import QWEN_35B, manifest_of, with_drafter
from dflash_trt.bench.synthetic import RandomWeights
from dflash_trt.bundle.hashes import FileRecord
from dflash_trt.bundle.manifest import EXPECTED, GRAPH_SUFFIXES, TOKENIZER, Bundle
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.plan import Plan
from dflash_trt.ops import trials
from dflash_trt.policy.choice import Fixed
from dflash_trt.verify.expected import LONG_CONTEXT, STEP_ROWS, stored_columns
from tests.support.pairs import REFERENCE
from tests.support.stand_ins import tensorrt
from tests.support.stand_ins.card import META, Ledger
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


def write_configs(configs, folder):
    """Gives the arguments that name the pair."""
    for name, config in zip(("target", "drafter"), configs, strict=True):
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    return [folder / "target", "--draft", folder / "drafter"]


def without_files(monkeypatch, configs, quantize):
    """Export writes only a tokenizer, and whatever else is read from the bundle has the right shape."""
    manifest = manifest_of(configs, quantize=quantize)
    files = {graph + suffix: FileRecord(size=0, sha256="") for graph in manifest.graphs for suffix in GRAPH_SUFFIXES}

    def export(model, draft, output, **_):
        shutil.copytree(REFERENCE / "qwen3" / "target", output / TOKENIZER)
        return output

    monkeypatch.setattr("dflash_trt.named.preparing.export_pair", export)
    monkeypatch.setattr(Bundle, "open", lambda folder: Bundle(folder, manifest.model_copy(update={"files": files})))
    monkeypatch.setattr(Bundle, "require_intact", lambda *_: None)
    monkeypatch.setattr(
        "dflash_trt.bundle.graphs.StoredWeights", lambda bundle, graph: RandomWeights(bundle.manifest, graph, META)
    )
    replace_everywhere(monkeypatch, "read_tensors", partial(_stored_tensors, manifest))
    replace_everywhere(monkeypatch, "host_memory", lambda: 64 * 10**9)
    replace_everywhere(monkeypatch, "installed_flavours", list)


def _stored_tensors(manifest, path):
    target, rows = manifest.target, LONG_CONTEXT + STEP_ROWS
    if path.name != EXPECTED:
        shapes = {name: shape for name, (_, shape) in manifest.drafter.candidate_head().stored_tables().items()}
        shapes["embedding"] = (target.vocab_size, target.hidden_size)
        return {name: torch.empty(shape, dtype=manifest.torch_dtype) for name, shape in shapes.items()}
    columns = len(range(target.vocab_size)[stored_columns(target.vocab_size)])
    shapes = {"taps": (rows, manifest.tap_width), "hidden": (2, target.hidden_size), "logits": (rows, columns)}
    for prefix in ("draft", "long_draft"):
        shapes |= {
            f"{prefix}_hidden": (manifest.depth, target.hidden_size),
            f"{prefix}_logits": (manifest.depth, columns),
        }
    return {name: torch.zeros(shape) for name, shape in shapes.items()} | {
        "tokens": torch.zeros(rows, dtype=torch.long)
    }


def with_full_tensorrt(monkeypatch):
    """Its plugin wins the trial of routes, so the engines are built, checked, dropped and opened again."""

    def open_engines(manifest, engines, device, cuda_graphs, peers):
        readers = {graph: RandomWeights(manifest, graph, device) for graph in manifest.graphs}
        backend = TorchBackend(manifest, readers, engines.record.limits, device, cuda_graphs=cuda_graphs)
        backend.name, backend.abilities = "tensorrt", replace(backend.abilities, min_rows=2)
        return backend

    seconds = trials.seconds
    tensorrt.install(monkeypatch)
    monkeypatch.setattr(trials, "seconds", seconds)
    monkeypatch.setattr("dflash_trt.verify.building.routes_by_speed", lambda _, records, __: [records[0].attention])
    monkeypatch.setattr("dflash_trt.engines.build._build_graph", lambda *_: b"an engine")
    monkeypatch.setattr(choice, "open_engines", open_engines)


def as_the_first_rank(monkeypatch, card):
    """The others are left out. They hold the same share of the target and nothing else."""

    def add_up(x):
        card.sums += 1
        card.launches += 1
        return x

    class Followers:
        peers = SimpleNamespace(rank=0, add_up=add_up, broadcast=lambda x: None)

        def __init__(self, orders, device):
            pickle.dumps(orders)

        def doing(self, call):
            return nullcontext(pickle.dumps(call))

        def __getattr__(self, name):
            return lambda *_: None

    monkeypatch.setattr(choice, "Followers", Followers)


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
        engine, scheduler = service.engine, service.engine._worker.scheduler
        service.warm_up()
        captured, prompt = len(card.graphs), [token % 200 for token in range(PROMPT_TOKENS)]
        scheduler.policy = Fixed(TREE)
        with counting(monkeypatch, card, "prefill") as chunks, counting(monkeypatch, card, "launch") as rounds:
            first = engine.generate(prompt, Options(max_new_tokens=30, temperature=0.7, top_p=0.9, ignore_eos=True))
        engine.generate([7] * 17, Options(max_new_tokens=8, ignore_eos=True))
        later = engine.generate(prompt + first.token_ids[:-5] + [9] * 99, Options(max_new_tokens=8, ignore_eos=True))
        assert len(card.graphs) == captured and not scheduler.decoder.backend.runner.failed
        found.update(
            backend=engine.backend.split()[0],
            limits=scheduler.decoder.limits,
            chunks=len(chunks),
            launches=rounds[3][0] - rounds[2][0],
            host_reads=rounds[3][1] - rounds[2][1],
            sums=card.most_sums_in_a_step,
            graphs=captured,
            reused=later.cached_tokens,
        )

    monkeypatch.setattr("dflash_trt.serve.server.run_server", converse)
    as_the_first_rank(monkeypatch, card)
    card.install(monkeypatch)
    with Ledger(card):
        run("serve", *arguments, "--port", 0)
    return found
