"""The reference pairs, and ways to make variants of them. It needs no more than torch and Transformers."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.bundle.hashes import file_records
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle, _read_manifest
from dflash_trt.export.ngram_file import table_in_memory
from dflash_trt.export.pair import Pair
from dflash_trt.runtime.loading import Models
from dflash_trt.startup.args import EngineArgs
from dflash_trt.startup.launch import open_models
from dflash_trt.text.pictures import picture_part

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests" / "data" / "reference"
QUANTISED = ROOT / "tests" / "data" / "quantised"
PAIRS = ("qwen3", "llama", "window", "dflash2")
HYBRID = "qwen3_5"
WITH_EXPERTS = ("qwen3_moe", "qwen3_5_moe", "qwen3_next")
SPARSE = "qwen4"
SEQUENTIAL = ("dspark", "domino")
DSPINE, MTP = "dspine", "qwen3_5-mtp"
WITH_WINDOWS = ("gemma4", "muse_glimmer", "gpt_oss")
WITH_PICTURES = ("qwen3_5-vision", "gemma4-vision")


def recorded(name):
    """Each picture that a row names by its path comes inline."""

    def inline(part):
        return picture_part(REFERENCE / name / part["image_url"]["url"]) if "image_url" in part else part

    lines = (REFERENCE / name / "expected.jsonl").read_text().splitlines()
    return [json.loads(line, object_hook=inline) for line in lines]


def drafter_in(folder):
    return folder / "drafter" if (folder / "drafter").exists() else "mtp" if folder.name == MTP else None


def torch_models(folder, device="cpu", slots=1, length=512, cuda_graphs=True, gpu_limits=False, export=None, **pool):
    """A pair on the torch backend, straight from its checkpoints. `export` has arguments of `Pair`."""
    pair = Pair(folder / "target", **{"draft": drafter_in(folder)} | (export or {}))
    limits = Limits(length, slots, **{"max_total_tokens": length * slots} | pool)
    manifest = pair.manifest("float32")
    limits = limits.on_gpu() if gpu_limits or device != "cpu" else limits
    backend = TorchBackend(manifest, pair.readers(), limits, torch.device(device), 1, cuda_graphs)
    tables = {name: table.to(device) for name, table in pair.tables().items()}
    ngrams = table_in_memory(pair.target_weights, manifest, backend.device)
    return Models(backend, tables, pair.tokenizer, limits, ngrams=ngrams)


def models_of(bundle, backend="auto", max_model_len=None, max_num_seqs=None, **flags):
    """A bundle, or its folder, loaded as a command would load it."""
    bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    return open_models(
        bundle, EngineArgs(backend=backend, max_model_len=max_model_len, max_num_seqs=max_num_seqs, **flags)
    )


def copy_pair(name, folder):
    return Path(shutil.copytree(REFERENCE / name, folder / name))


def edit_json(path, **changes):
    """A dict is merged into the one that is there, and `...` removes a key."""
    path = path / "config.json" if path.is_dir() else path
    values = json.loads(path.read_text())
    for key, change in changes.items():
        merge = isinstance(change, dict) and isinstance(values.get(key), dict)
        values[key] = {k: v for k, v in (values[key] | change).items() if v is not ...} if merge else change
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def authors_run(pair, prompt, new_tokens, block_size=None):
    """The tokens, rounds and first draft logits that the authors' package gives."""
    import pytest
    from transformers import AutoModelForCausalLM

    package = pytest.importorskip("dflash.model")
    package._cuda_time = lambda: 0.0
    kind = json.loads((pair / "drafter" / "config.json").read_text())["architectures"][0]
    drafter = getattr(package, kind).from_pretrained(pair / "drafter", dtype=torch.float32)
    target, hidden = AutoModelForCausalLM.from_pretrained(pair / "target", dtype=torch.float32), []
    drafter.register_forward_hook(lambda _module, _inputs, output: hidden.append(output))
    run = package.dflash_generate(
        drafter, target, torch.tensor([prompt]), new_tokens, None, block_size=block_size, return_stats=True
    )
    with torch.inference_mode():
        logits = drafter.compute_logits(hidden[0][0, 1:], target.lm_head)
    return run.output_ids[0, len(prompt) :].tolist(), run.acceptance_lengths, logits


def rehash(folder):
    """Make a changed bundle look as if export had written it so."""
    manifest = _read_manifest(folder)
    files = {name: record for name, record in file_records(folder).items() if name in manifest.files}
    manifest.model_copy(update={"files": files}).write(folder)


def require_on_the_hub(model):
    """Only a hub that cannot be reached is a reason to skip. Any refusal of ours is a failure."""
    import pytest
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        snapshot_download(model, allow_patterns=["config.json"])
    except LocalEntryNotFoundError as error:
        pytest.skip(str(error))
