"""Everything worth running on a machine with a GPU and no network, from the checkout:

    python -m tests.gpu_check

It needs torch, Triton and Transformers. What needs more is skipped by name. With --tiny it runs on a CPU, at toy sizes.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import torch

from dflash_trt.backends.pytorch import TorchBackend
from dflash_trt.bench.synthetic import fastest, random_weights
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest, Source
from dflash_trt.checkpoints.config import Config, drafter_settings, target_settings
from dflash_trt.decode.round import PLAIN, Plan
from dflash_trt.decode.sampling import Needs
from dflash_trt.kernels import attention
from dflash_trt.runtime.loading import Models
from dflash_trt.train.blocks import Blocks, draft_blocks
from tests import device_checks
from tests.pairs import PAIRS, REFERENCE, ROOT, torch_models

CONTEXT = 400
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "vocab_size": 151936}
TOY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8, "vocab_size": 256}


def check_correctness(device):
    for dtype, size, norm in product(device_checks.KERNEL_TOLERANCES, (64, 128), (False, True)):
        inputs = device_checks.kv_inject_inputs(dtype, size, norm)
        expected = attention.kv_inject(*(cache.clone() for cache in inputs[:2]), *inputs[2:], 1e-6)
        device_checks.check_written_caches(device_checks.run_kernel(inputs, device), expected, inputs)
    print("ok: the KvInject kernel")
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
    tests = ["tests/test_reference.py", "tests/test_on_device.py"]
    return subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu", "-rs", "-q", *tests], cwd=ROOT).returncode


def report_costs(sizes, device):
    from transformers import AutoModelForCausalLM, Qwen3Config

    shared = sizes | {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
    target = shared | {"num_hidden_layers": 36}
    drafter = shared | {"num_hidden_layers": 5, "num_target_layers": 36, "dflash_config": {"mask_token_id": 1}}
    settings = target_settings(Config(target, "target")), drafter_settings(Config(drafter, "drafter"))
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    source, limits = Source(name="random", revision=None), Limits(512, 1)
    manifest = Manifest(
        dtype=dtype,
        quantization=None,
        target=settings[0],
        drafter=settings[1],
        target_source=source,
        drafter_source=source,
        stop_token_ids=(),
        draft_vocab_size=None,
    ).with_declared_state()
    readers = {graph: random_weights(manifest, graph, device) for graph in manifest.graphs}
    backend = TorchBackend(manifest, readers, limits, device)
    decoder = Models(backend, {"embedding": readers["head"]("lm_head.weight")}, None, limits).decoder()

    def one_round(plan):
        decoder.launch(plan, Needs(), 1, CONTEXT)
        decoder.collect()

    with backend.active():
        plans = (PLAIN, Plan(16), Plan(32, branching=True))
        seconds = {str(plan): fastest(lambda plan=plan: one_round(plan), device) for plan in plans}

    with device, torch.no_grad():
        config = Qwen3Config(**{key: value for key, value in target.items() if key != "model_type"})
        model = AutoModelForCausalLM.from_config(config, dtype=backend.dtype).eval()
        cache = model(torch.ones(1, CONTEXT, dtype=torch.long), logits_to_keep=1).past_key_values
        token = torch.ones(1, 1, dtype=torch.long)
        seconds["Transformers"] = fastest(lambda: model(token, past_key_values=cache).logits.argmax().item(), device)
        source = torch.empty(1 << (30 if device.type == "cuda" else 24), dtype=torch.uint8)
        bandwidth = 2 * len(source) / fastest(source.clone, device)

    counts = manifest.weight_counts()
    plain = (counts["target"] + counts["head"]) * backend.dtype.itemsize
    drafting = plain + (counts["drafter"] + counts["head"]) * backend.dtype.itemsize
    print(f"\n{backend.description}, {dtype}, {CONTEXT} tokens of context, copying {bandwidth / 1e9:.0f} GB/s")
    print(f"{'step':14}{'ms':>8}{'floor':>8}")
    for name, value in seconds.items():
        print(f"{name:14}{value * 1e3:8.2f}{(drafting if ':' in name else plain) / bandwidth * 1e3:8.2f}")


def main():
    tiny = "--tiny" in sys.argv
    if not tiny and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this script on a CPU, add --tiny.")
    if tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    device = "cpu" if tiny else "cuda"
    check_correctness(device)
    status = run_pytest()
    torch.compiler.reset()  # the tiny pairs have used up the limit on recompiling
    report_costs(TOY if tiny else QWEN3_8B, torch.device(device))
    sys.exit(status)


if __name__ == "__main__":
    main()
