"""`python -m tests.support.stand_ins.simulated_card ARGUMENTS` is `dflash-trt ARGUMENTS` on a simulated card.

Tensors on the card are torch's fake CUDA tensors, which have no values and raise an error where devices are mixed.
Tensors on the host are real. Triton specialises each launch and turns each new kernel into its first IR, as on a GPU,
and a line on standard error says so. It needs a CUDA build of torch. These variables set the scene:

    SIMULATED_MODEL=27B     a model's name stands for four layers of the 27B at full width, in int4, with no files
    SIMULATED_FAULT=NAME    plants one of `FAULTS`
"""

import os
import sys
from multiprocessing import forkserver
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import triton.compiler
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget

from dflash_trt.backends import worker
from dflash_trt.backends.ranks import workers
from dflash_trt.bench import checkup
from dflash_trt.bench.sizes import QWEN4_35B, QWEN_27B, manifest_of
from dflash_trt.cli.main import main
from dflash_trt.ops import autotune
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees
from dflash_trt.startup import exporting
from dflash_trt.verify.expected import relative_error
from tests.support.rehearsal import few_layers, without_files
from tests.support.stand_ins.card import Card, as_read, aten, without_generator
from tests.support.stand_ins.cuda import replace_everywhere

MATRIX_PRODUCTS = (aten.mm.default, aten.mm.dtype, aten.bmm.default, aten.addmm.default, aten.baddbmm_.default)


def say(line):
    os.write(2, f"simulated card: {line}\n".encode())


class SimulatedCard(Card):
    def __init__(self):
        super().__init__(24 * 10**9)
        self.device, self.fakes = torch.device("cuda", 0), FakeTensorMode(allow_non_fake_inputs=True)

    def ledger(self):
        return OnlyCudaIsFake(self)

    def install(self, monkeypatch):
        def pinned_bytes(address, size):
            return torch.empty(size, dtype=torch.uint8, device=self.device)

        def on_the_host(*arguments, export=exporting.export_pair, **keywords):
            with _disable_current_modes():
                return export(*arguments, **keywords)

        self.install_cuda(monkeypatch)
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(self, "device", device))
        monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda first, second: True)
        monkeypatch.setattr(FakeTensor, "data_ptr", lambda tensor: 512 + tensor.storage_offset() * tensor.itemsize)
        monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist())
        monkeypatch.setattr("dflash_trt.base.device.device_bytes", pinned_bytes)
        monkeypatch.setattr("dflash_trt.ops.operation.Random.__init__", _without_a_generator)
        monkeypatch.setattr(exporting, "export_pair", on_the_host)
        monkeypatch.setattr(triton.compiler, "compile", self._compile)
        monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl)
        monkeypatch.setattr(workers, "WORKER_MODULE", __spec__.name)
        replace_everywhere(monkeypatch, "installed_flavours", list)
        replace_everywhere(
            monkeypatch, "relative_error", lambda *given, real=relative_error, **more: 0 * real(*given, **more)
        )
        monkeypatch.setattr(
            autotune, "find_spec", lambda name: name in ("triton", "torch")
        )  # the libraries would need values
        monkeypatch.setattr(
            torch.profiler, "profile", lambda activities: nullcontext(SimpleNamespace(key_averages=list))
        )
        target = GPUTarget("cuda", self.sm, 32)
        driver = {"get_current_device": int, "get_current_stream": int, "get_current_target": lambda: target}
        triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def _compile(self, source, target, options):
        """As `triton.compile`, up to its first IR."""
        assert not self.is_capturing, "a capture cannot hold a compilation"
        backend, context = triton.compiler.make_backend(target), ir.context()
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        source.make_ir(target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
        say(f"compiled {source.fn.module}.{source.name} {list(source.constants.values())}")
        return SimpleNamespace(
            run=partial(self._launch, source.name), function=None, packed_metadata=None, launch_metadata=lambda *_: None
        )

    def _launch(self, name, *arguments):
        devices = {argument.device for argument in arguments if torch.is_tensor(argument)}
        assert devices == {self.device}, f"a kernel on {self.device} was given tensors on {devices}"
        self.launch(name, arguments[:3])


def _without_a_generator(random, device):
    random._where = {"device": device}


class OnlyCudaIsFake(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card
        torch._C._ensureCUDADeviceGuardSet()
        torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device="cuda")` comes here as a copy

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, card = keywords or {}, self.card
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)]
        is_given_fakes = any(isinstance(tensor, FakeTensor) for tensor in tensors)
        if function is torch.ops.prim.device.default:
            return arguments[0].fake_device
        if not is_given_fakes and getattr(keywords.get("device"), "type", None) != "cuda":
            return function(*arguments, **keywords)
        if is_given_fakes and (value := as_read(card, function, arguments, keywords)) is not None:
            assert not card.is_capturing, "a capture cannot hold a copy to the host"
            return value
        from_the_host = [tensor for tensor in tensors if not isinstance(tensor, FakeTensor) and tensor.dim()]
        assert not (from_the_host and card.is_capturing), f"a capture cannot hold the upload for {function}"
        is_upload = function in (aten.copy_.default, aten._to_copy.default) and not isinstance(tensors[-1], FakeTensor)
        if is_upload and not (keywords.get("non_blocking") or arguments[2:3] == (True,)):
            say("the host waits for an upload")
        if function is aten._to_copy.default and not is_given_fakes:  # which would otherwise be copied for real
            like = torch.empty_like(arguments[0], device="meta", dtype=keywords.get("dtype"))
            function, arguments = aten.empty_strided.default, (like.shape, like.stride())
            keywords = {"dtype": like.dtype, "device": keywords["device"]}
        if function in MATRIX_PRODUCTS:  # fake tensors skip this check
            assert len({tensor.dtype for tensor in tensors}) == 1, f"{function} was given several types"
        card.launches += not function.is_view and "empty" not in str(function)
        with card.fakes, suppress(DynamicOutputShapeException):
            return function(*arguments, **without_generator(keywords))
        card.read()  # the result's size depends on values, all of which are taken to be true
        result = function(*tree_map_only(torch.Tensor, _on_meta, arguments), **keywords)
        with card.fakes:
            return torch.empty(result.shape, dtype=result.dtype, device=card.device)


def _on_meta(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Nccl:
    """Each rank says what it would exchange. They must all say the same."""

    Options = dist.ProcessGroupNCCL.Options

    def __init__(self, store, rank, size, options):
        self._rank = rank

    def _exchange(self, name, tensors):
        (tensor,) = tensors
        assert tensor.device == CARD.device and tensor.is_contiguous()
        say(f"rank {self._rank} {name} {tensor.dtype} {list(tensor.shape)} captured={CARD.is_capturing}")
        return SimpleNamespace(wait=lambda: True)

    def allreduce(self, tensors):
        return self._exchange("allreduce", tensors)

    def broadcast(self, tensors):
        return self._exchange("broadcast", tensors)

    def abort(self):
        pass


def _plant_a_tensor_on_the_host(monkeypatch):
    def emit(slots, tokens, count, *others, real=Slots.emit):
        return real(slots, tokens, count + torch.zeros(len(count), dtype=torch.long), *others)

    monkeypatch.setattr(Slots, "emit", emit)


def _plant_a_read_in_a_capture(monkeypatch):
    accept = trees.accept_chain
    monkeypatch.setattr(trees, "accept_chain", lambda tree, *others: (int(tree.depth.max()), accept(tree, *others))[1])


FAULTS = {"device": _plant_a_tensor_on_the_host, "read": _plant_a_read_in_a_capture}
CARD = SimulatedCard()


def simulate():
    monkeypatch = pytest.MonkeyPatch()
    CARD.install(monkeypatch)
    small = few_layers(QWEN4_35B, num_experts=16, ngram_vocab_size_base=1000, vocab_size=32768, eos_token_id=1)
    small = small[0], small[1] | {"vocab_size": 32768}
    monkeypatch.setattr(checkup, "usual_models", lambda dtype: {"a small Qwen4": manifest_of(small, dtype, "int4")})
    # An example of each operation, since the torch functions take a minute at real sizes even with no values.
    monkeypatch.setattr(checkup, "OPERATIONS", [replace(op, examples=op.examples[-1:]) for op in checkup.OPERATIONS])
    monkeypatch.setattr(checkup, "LENGTHS", checkup.Lengths(2000, 2500, 11000))
    monkeypatch.setattr(checkup, "TRAFFIC", checkup.Traffic(8, 200, 20))
    monkeypatch.setattr(checkup, "BACKENDS", ["torch"])  # the others do not use the card
    monkeypatch.setattr(
        forkserver, "set_forkserver_preload", lambda _: forkserver._forkserver.set_forkserver_preload([__spec__.name])
    )
    if os.environ.get("SIMULATED_MODEL"):
        without_files(monkeypatch, few_layers(QWEN_27B), "int4")
    if fault := os.environ.get("SIMULATED_FAULT"):
        FAULTS[fault](monkeypatch)
    CARD.ledger().__enter__()


if __name__ in ("__main__", "__mp_main__"):  # the second is a part of `doctor --full`
    simulate()
if __name__ == "__main__":
    (worker.main if sys.argv[1].isdecimal() else main)()
