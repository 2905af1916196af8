"""`resolve` is a pure function, so this is a table of arguments, models and machines, with no stand-in."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from dflash_trt import DFlashError
from dflash_trt.base.device import Gpu
from dflash_trt.bench.sizes import QWEN_27B, manifest_of, qwen3
from dflash_trt.bundle.hashes import FileRecord
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.bundle.shards import sharded
from dflash_trt.engines.library import TensorRt
from dflash_trt.startup.args import EngineArgs
from dflash_trt.startup.machine import Machine
from dflash_trt.startup.resolve import resolve

GB = 10**9
FULL, OLD, RTX = (
    TensorRt("tensorrt", "11.1.0"),
    TensorRt("tensorrt", "10.3.0"),
    TensorRt("tensorrt_rtx", "1.7", (86, 89)),
)
STORED, PYTHON = "tensorrt with our plugin, stored in the engine", "tensorrt with our plugin, run from Python"
NATIVE = "tensorrt with TensorRT's own attention"
SERVING = {"default_num_seqs": None}
MODELS = {
    "27B": (QWEN_27B, "bfloat16", "int4"),
    "27B in fp8": (QWEN_27B, "bfloat16", "fp8"),
    "27B in bfloat16": (QWEN_27B, "bfloat16"),
    "8B": (qwen3("8B"), "bfloat16"),
    "4B in float32": (qwen3("4B"), "float32"),
}


def card(gigabytes, *tensorrts, sm=89, **more):
    missing = {"trtllm": "it is not installed", "tensorrt": None if tensorrts else "it is not installed"}
    return Machine(
        Gpu(torch.device("cuda", 0), sm), gigabytes * GB, 128 * GB, False, tensorrts, missing=missing, **more
    )


CPU, RTX_4090, H100 = Machine(None, 64 * GB, 64 * GB, True), card(24, FULL), card(80, FULL, sm=90)


@cache
def by_name(model):
    return Bundle(Path("bundle"), manifest_of(*MODELS[model]), is_managed=True)


def by_hand(model):
    return replace(by_name(model), is_managed=False)


def resolved(bundle, machine, built=(), **flags):
    args = EngineArgs(**flags)
    return resolve(args, sharded(bundle, args.tensor_parallel_size), machine, built)


def built_for(model, machine, form=0, **flags):
    engines = resolved(by_name(model), machine, backend="tensorrt", **flags).deployments[form].engines
    files = {"target.engine": FileRecord(size=1, sha256="")}
    return replace(engines, record=engines.record.model_copy(update={"files": files}))


def sizes(deployment):
    limits = deployment.limits
    return limits.max_model_len, limits.max_num_seqs, limits.max_total_tokens, limits.kv_cache_dtype


@pytest.mark.parametrize(
    ("bundle", "model", "machine", "flags", "order", "limits"),
    [
        (by_name, "4B in float32", CPU, {}, ["onnxruntime"], (32768, 1, 0, "auto")),
        (by_name, "4B in float32", CPU, {"max_model_len": 4096} | SERVING, ["onnxruntime"], (4096, 4, 0, "auto")),
        (by_hand, "4B in float32", CPU, SERVING, ["onnxruntime"], (4096, 8, 0, "auto")),
        (by_hand, "4B in float32", CPU, {"kv_cache_dtype": "int8"}, ["torch"], (4096, 1, 4096, "int8")),
        (by_hand, "4B in float32", CPU, {"tensor_parallel_size": 2}, ["torch"], (4096, 1, 4096, "auto")),
        (by_hand, "4B in float32", H100, {"backend": "torch"}, ["torch"], (4096, 1, 4096, "auto")),
        (by_hand, "8B", CPU, {}, ["torch"], (4096, 1, 4096, "auto")),
        (by_hand, "8B", H100, SERVING, ["torch"], (4096, 8, 32768, "auto")),
        (by_name, "8B", H100, SERVING, [STORED, PYTHON, NATIVE, "torch"], (40960, 64, 270336, "auto")),
        (by_name, "8B", H100, {}, [STORED, PYTHON, NATIVE, "torch"], (40960, 1, 40960, "auto")),
        (by_name, "8B", H100, {"backend": "tensorrt"}, [STORED, PYTHON, NATIVE], (40960, 1, 40960, "auto")),
        (by_name, "8B", H100, {"quantize_activations": True}, ["torch"], (40960, 1, 40960, "auto")),
        (by_name, "8B", H100, {"kv_cache_dtype": "int8"}, [STORED, PYTHON, "torch"], (40960, 1, 40960, "int8")),
        (by_name, "8B", card(80, OLD), {}, [PYTHON, "torch"], (40960, 1, 40960, "auto")),
        (by_name, "8B", card(80, FULL, has_triton=False), {}, [NATIVE, "torch"], (40960, 1, 0, "auto")),
        (by_name, "8B", card(80, RTX), {}, [NATIVE, "torch"], (40960, 1, 0, "auto")),
        (by_name, "8B", card(80, RTX, sm=90), {}, ["torch"], (40960, 1, 40960, "auto")),
        (by_name, "27B", card(24), SERVING, ["torch"], (98304, 1, 98304, "auto")),
        # TensorRT's own attention would get a shorter context there.
        (by_name, "27B", RTX_4090, SERVING, [STORED, PYTHON, "torch"], (98304, 1, 98304, "auto")),
        (by_name, "27B", card(24, RTX), SERVING, ["torch"], (98304, 1, 98304, "auto")),
        (by_name, "27B", card(21), SERVING, ["torch"], (98304, 1, 98304, "int8")),
        (by_name, "27B in fp8", RTX_4090, {"tensor_parallel_size": 2}, ["torch"], (131072, 1, 131072, "auto")),
        (by_name, "27B in fp8", card(80, FULL, sm=80), {}, ["torch"], (131072, 1, 131072, "auto")),
    ],
)
def test_the_deployments_in_their_order_and_the_limits_of_the_first(bundle, model, machine, flags, order, limits):
    resolution = resolved(bundle(model), machine, **flags)
    assert (list(map(str, resolution.deployments)), sizes(resolution.deployments[0])) == (order, limits)
    assert resolution.refusal is None and resolution == resolved(bundle(model), machine, **flags)


@pytest.mark.parametrize(
    ("bundle", "built", "flags", "is_taken", "limits"),
    [
        (by_hand, {"max_model_len": 9000, "max_num_seqs": 3}, SERVING, True, (9000, 3, 27000, "auto")),
        (by_hand, {"max_model_len": 9000, "max_num_seqs": 3}, {"max_model_len": 500}, True, (500, 1, 500, "auto")),
        (by_hand, {"max_model_len": 9000}, {"max_model_len": 9001}, False, (9001, 1, 9001, "auto")),
        (by_hand, {"max_num_seqs": 2}, {"default_num_seqs": 5}, True, (40960, 2, 81920, "auto")),
        (by_hand, {"form": 2, "max_num_seqs": 4}, {"max_total_tokens": 5000} | SERVING, True, (5000, 1, 0, "auto")),
        (by_name, {"max_num_seqs": 2}, {"default_num_seqs": 5}, False, (40960, 5, 204800, "auto")),
        # A cache in int8 changes the text, so it is not taken only because its engines are there.
        (by_name, {"kv_cache_dtype": "int8"}, {}, False, (40960, 1, 40960, "auto")),
    ],
)
def test_engines_that_are_built_come_first_if_they_fit(bundle, built, flags, is_taken, limits):
    engines = built_for("8B", H100, **built)
    first, *others = resolved(bundle("8B"), H100, [engines], **flags).deployments
    assert (first.engines == engines, sizes(first)) == (is_taken, limits)
    assert not is_taken or list(map(str, others)) == ["torch"]


@pytest.mark.parametrize(
    ("machine", "note"),
    [
        (card(80), "With TensorRT installed"),
        (card(80, FULL), "built for sm 90, and this GPU is sm 89"),
        (card(80, OLD, sm=90), "built with tensorrt 11.1.0, and this is tensorrt 10.3.0"),
    ],
)
def test_a_note_says_why_there_are_no_engines(machine, note):
    resolution = resolved(by_hand("8B"), machine, [built_for("8B", H100)])
    assert list(map(str, resolution.deployments)) == ["torch"] and note in resolution.notes[0]


@pytest.mark.parametrize(
    ("bundle", "machine", "flags", "remedy"),
    [
        (by_name("27B in bfloat16"), RTX_4090, {}, "It would fit with --quantize int4"),
        (by_name("27B"), RTX_4090, {"max_model_len": 131072}, "--kv-cache-dtype int8"),
        (by_hand("8B"), RTX_4090, {"max_model_len": 16384, "max_num_seqs": 4}, "--max-total-tokens 16384"),
        (by_hand("4B in float32"), replace(CPU, memory=GB), {}, "this machine has 1.0 GB. Use a smaller model"),
    ],
)
def test_what_does_not_fit_is_refused_with_what_would(bundle, machine, flags, remedy):
    assert remedy in resolved(bundle, machine, **flags).refusal


@pytest.mark.parametrize(
    ("bundle", "machine", "flags", "message"),
    [
        (by_hand, H100, {"backend": "tensorrt", "max_num_seqs": 2}, "dflash-trt build bundle --max-num-seqs 2"),
        (by_name, CPU, {"backend": "tensorrt"}, "torch sees no NVIDIA GPU"),
        (by_name, CPU, {"backend": "onnxruntime"}, "no bfloat16 kernels"),
        (by_name, card(80, RTX), {"backend": "tensorrt", "kv_cache_dtype": "int8"}, "Only our own attention"),
        (by_name, H100, {"max_model_len": 40961}, "takes from 2 to 40960"),
        (by_name, H100, {"max_num_seqs": 0}, "from 1 to 256"),
    ],
)
def test_what_cannot_be_had_is_an_error(bundle, machine, flags, message):
    with pytest.raises(DFlashError, match=message):
        resolved(bundle("8B"), machine, **flags)
