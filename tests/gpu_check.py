"""Everything worth running on a machine with a GPU and no network, from the checkout:

    python -m tests.gpu_check

It needs torch, Triton and Transformers. What needs more is skipped by name. With --tiny it runs on a CPU, at toy sizes.
"""

import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.base.options import Options
from dflash_trt.bench.synthetic import fastest, qwen3_manifest, random_weights
from dflash_trt.bundle.limits import Limits
from dflash_trt.decode.decoder import Chunk
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.attention import launches
from dflash_trt.ops.sampling.sampling import Needs
from dflash_trt.runtime.loading import Models
from dflash_trt.train.blocks import Blocks, draft_blocks
from tests.support import device_checks
from tests.support.attention_cases import assert_equals_torch, make_case
from tests.support.pairs import PAIRS, REFERENCE, ROOT, torch_models

CONTEXTS = (512, 4096, 32768)
TOY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8, "vocab_size": 256, "num_hidden_layers": 4}


def check_correctness(device):
    dtypes = [torch.float32, torch.float16, *([torch.bfloat16] if device == "cuda" else [])]
    forms = [{"rows": 16}, {"rows": 40, "window": 20, "ring": True}, {"rows": 8, "context": 9, "norm": False}]
    for dtype, size, form in product(dtypes, (64, 128, 256) if device == "cuda" else (16,), forms):
        case = make_case(0, [3, 600 if device == "cuda" else 40], dtype=dtype, size=size, **form)
        assert_equals_torch(case, case.run(launches, device, unused=torch.nan))
    print("ok: the KvInject kernels")
    for name, graphs in product(PAIRS, (False, True) if device == "cuda" else (False,)):
        models = torch_models(REFERENCE / name, device, slots=3, cuda_graphs=graphs)
        device_checks.check_recorded_rounds(models, name)
        device_checks.check_recorded_tokens_with_trees(models, name)
        assert not (models.backend.runner.failed), "CUDA graph capture failed"
        print(f"ok: {name} on torch, CUDA graphs {'on' if graphs else 'off'}")
    check_training_attention(models, device)


def check_training_attention(models, device):
    drafter, embedding = models.backend.modules["drafter"], models.tables["embedding"]
    for count in (5, 60):
        anchors = torch.arange(1, count + 1, device=device)
        batch = [Blocks(torch.randn(count, drafter.settings.tap_width, device=device), anchors, anchors)]
        with torch.no_grad():
            flex, dense = (draft_blocks(drafter, embedding, batch, flex=flex) for flex in (True, False))
        torch.testing.assert_close(flex, dense, atol=1e-2, rtol=1e-2)
    print("ok: FlexAttention under the training mask")


def run_pytest():
    missing = [name for name in ("pytest", "hypothesis", "onnx", "onnx_ir", "onnxruntime") if not find_spec(name)]
    if missing:
        print(f"skipped: pytest -m gpu (exported bundles and TensorRT engines), for want of {', '.join(missing)}")
        return 0
    tests = ["tests/ops/test_kernels.py", "tests/backends/test_on_device.py"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-m", "gpu", "-k", "not compiles and not float32", "-rs", "-q", *tests],
        cwd=ROOT,
    ).returncode


def report_costs(manifest, contexts, device):
    limits = Limits(max(contexts) + 64, 1).on_gpu()
    readers = {graph: random_weights(manifest, graph, device) for graph in manifest.graphs}
    backend = TorchBackend(manifest, readers, limits, device)
    decoder = Models(backend, {"embedding": readers["head"]("lm_head.weight")}, None, limits).decoder()
    for name, verdict in backend.verdicts.items():
        print(f"{name}: {verdict.reason}")

    def one_round(plan, needs, context):
        decoder.slots.length.fill_(context)
        decoder.launch(plan, needs, 1, context)
        decoder.collect()

    def one_chunk(context):
        rows = min(context, limits.prefill_rows)
        decoder.slots.length.fill_(context - rows)
        decoder.prefill(0, [Chunk(context - rows, [0] * rows)])

    steps = {str(plan): partial(one_round, plan, Needs()) for plan in (PLAIN, Plan(16), Plan(32, branching=True))}
    steps |= {"chain:16 top-p": partial(one_round, Plan(16), Needs(True, True)), "prefill chunk": one_chunk}
    with backend.active():
        decoder.slots.configure(0, Options(temperature=0.7, top_p=0.9), 0, [0], [])
        seconds = {
            name: [fastest(partial(step, context), device) for context in contexts] for name, step in steps.items()
        }
    seconds["Transformers"] = transformers_steps(manifest.target, contexts, backend.dtype, device)

    source = torch.empty(1 << (30 if device.type == "cuda" else 24), dtype=torch.uint8, device=device)
    bandwidth, counts = 2 * len(source) / fastest(source.clone, device), manifest.weight_counts()
    weights = (counts["target"] + counts["drafter"] + 2 * counts["head"]) * backend.dtype.itemsize
    caches = [Limits(context, 1).state_bytes(manifest.all_state, backend.dtype) for context in contexts]
    seconds["floor of a round"] = [(weights + size) / bandwidth for size in caches]
    print(f"\n{backend.description}, {manifest.dtype}, copying {bandwidth / 1e9:.0f} GB/s; milliseconds by context")
    print(" " * 18 + "".join(f"{context:9}" for context in contexts))
    for name, values in seconds.items():
        print(f"{name:18}" + "".join(f"{value * 1e3:9.2f}" for value in values))


@torch.no_grad()
def transformers_steps(target, contexts, dtype, device):
    """Seconds for one token after each context."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    sizes = target.model_dump(include={"vocab_size", "hidden_size", "intermediate_size"})
    config = Qwen3Config(
        num_hidden_layers=target.layers, num_attention_heads=target.heads, num_key_value_heads=target.kv_heads, **sizes
    )
    with device:
        model, seconds = AutoModelForCausalLM.from_config(config, dtype=dtype).eval(), []
        for context in contexts:
            cache, token = (
                model(torch.ones(1, context, dtype=torch.long), logits_to_keep=1).past_key_values,
                torch.ones(1, 1, dtype=torch.long),
            )
            seconds.append(fastest(lambda c=cache, t=token: model(t, past_key_values=c).logits.argmax().item(), device))
    return seconds


def main():
    tiny = "--tiny" in sys.argv
    if not tiny and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this script on a CPU, add --tiny.")
    if tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    device = "cpu" if tiny else "cuda"
    check_correctness(device)
    status = run_pytest()
    manifest = qwen3_manifest("8B", "float32", **TOY) if tiny else qwen3_manifest("8B")
    report_costs(manifest, (32, 64) if tiny else CONTEXTS, torch.device(device))
    sys.exit(status)


if __name__ == "__main__":
    main()
