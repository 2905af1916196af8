"""Deciding how a bundle will run: its backend, its attention and its limits. Nothing changes them afterwards."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dflash_trt.backends.deployment import Deployment
from dflash_trt.base.device import is_gpu
from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.engine_sets import EngineSet
from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.runtime.sizing.choice import largest_limits
from dflash_trt.runtime.sizing.fit import host_refusal, refusal
from dflash_trt.runtime.sizing.plan import Footprint, MemoryPlan
from dflash_trt.startup.args import ENGINE_BACKENDS, EngineArgs
from dflash_trt.startup.buildable import engines_to_build
from dflash_trt.startup.machine import Machine


@dataclass(frozen=True)
class Resolution:
    deployments: list[Deployment]  # in the order in which they are tried, unless timing shows another
    memory: dict[str, MemoryPlan]  # for each of them, by its name
    notes: list[str] = field(default_factory=list)  # why a backend is left out
    refusal: str | None = None  # if none of them fits


def resolve(args: EngineArgs, bundle: Bundle, machine: Machine, built: Sequence[EngineSet] = ()) -> Resolution:
    """Give the ways to run a bundle with those engines. This is a pure function, and reads no file."""
    return _Resolver(args, bundle, machine, built).resolution()


class _Resolver:
    def __init__(self, args: EngineArgs, bundle: Bundle, machine: Machine, built: Sequence[EngineSet]) -> None:
        self._args, self._bundle, self._machine, self._built = args, bundle, machine, built
        self._as_given = Limits.from_args(bundle.manifest.target, replace(args, max_num_seqs=args.num_seqs))
        where = {"is_on_a_gpu": is_gpu(machine.device), "shares_host_memory": machine.shares_host_memory}
        self._footprint = replace(Footprint.of_bundle(bundle), **where)  # type: ignore[arg-type]
        # A managed bundle is sized for serving unless a command needs more, so that one build does for them all.
        is_sized_freely = args.max_num_seqs is None and not (bundle.is_managed and args.default_num_seqs != 1)
        self._wanted = replace(args, max_num_seqs=None if is_sized_freely else args.num_seqs)
        self._notes: list[str] = []

    def resolution(self) -> Resolution:
        deployments = self._by_backend(self._args.backend) if self._args.backend != "auto" else self._automatic()
        memory = {
            str(deployment): self._footprint_of(deployment).plan(deployment.allocated_limits)
            for deployment in deployments
        }
        fitting = [deployment for deployment in deployments if self._fits(memory[str(deployment)])]
        if fitting and (reason := host_refusal(self._footprint, self._machine.host_memory, self._machine.memory)):
            return Resolution(fitting[-1:], memory, refusal=reason)
        if not fitting:
            last = deployments[-1]
            reason = refusal(self._footprint_of(last), last.allocated_limits, self._machine.memory)
            return Resolution([last], memory, refusal=reason + " Engines must be built for that." * bool(last.engines))
        # A shorter context is too high a price for any speed, unless the engines are there already.
        longest = max(deployment.limits.max_model_len for deployment in fitting)
        kept = [
            deployment
            for deployment in fitting
            if not deployment.needs_build or deployment.limits.max_model_len == longest
        ]
        return Resolution(kept, memory, self._notes)

    def _automatic(self) -> list[Deployment]:
        args, manifest, machine = self._args, self._bundle.manifest, self._machine
        if args.quantize_activations:
            return self._by_backend("torch")
        if not machine.gpu:
            needs_torch = _obstacles("onnxruntime", manifest, machine) or self._as_given.has_int8_cache
            return self._by_backend("torch" if needs_torch else "onnxruntime")
        usable = [backend for backend in ENGINE_BACKENDS if not _obstacles(backend, manifest, machine)]
        engines = [found for backend in usable if (found := self._fitting_engines(backend))]
        if not usable:
            self._notes.append("Using torch. With TensorRT installed, `dflash-trt build` makes engines.")
        elif not engines and self._bundle.is_managed and "tensorrt" in usable and manifest.ranks == 1:
            try:  # only one GPU can be timed, so several get engines only if they are asked for
                engines = self._engines_to_build("tensorrt")
            except DFlashError as error:
                self._notes.append(f"Using torch. {error}")
        elif not engines:
            self._notes.append(f"Using torch. {self._why_no_engines(usable[0])}")
        return [*map(self._on_engines, engines), *self._by_backend("torch")]

    def _by_backend(self, backend: str) -> list[Deployment]:
        if found := _obstacles(backend, self._bundle.manifest, self._machine):
            raise DFlashError(f"The {backend} backend cannot run: {'; '.join(found)}.")
        if backend not in ENGINE_BACKENDS:
            limits = self._limits(has_our_kernels=True)
            limits = limits.for_slots(self._args.num_seqs or limits.max_num_seqs)
            if backend == "onnxruntime":
                return [self._deployment(backend, limits.without_pool())]
            return [self._deployment(backend, limits.on_gpu() if self._machine.gpu else limits)]
        if engines := self._fitting_engines(backend):
            return [self._on_engines(engines)]
        if not self._bundle.is_managed:
            raise DFlashError(self._why_no_engines(backend))
        return list(map(self._on_engines, self._engines_to_build(backend)))

    def _deployment(self, backend: str, limits: Limits, engines: EngineSet | None = None) -> Deployment:
        args = self._args
        settings = args.threads, args.cuda_graphs, args.quantize_activations, args.language_model_only
        return Deployment(backend, self._machine.device, limits, engines, *settings)

    def _limits(self, has_our_kernels: bool) -> Limits:
        if not self._bundle.is_managed:
            return self._as_given
        footprint = replace(self._footprint, has_our_kernels=has_our_kernels)
        return largest_limits(footprint, self._machine.memory, self._wanted)

    def _on_engines(self, engines: EngineSet) -> Deployment:
        """Make a deployment whose limits keep within what the engines are built for."""
        args, built = self._args, engines.record.limits
        total = args.max_total_tokens or built.max_total_tokens or None
        length = args.max_model_len or min(built.max_model_len, total or built.max_model_len)
        slots = min(args.num_seqs or built.max_num_seqs, built.max_num_seqs)
        limits = Limits.from_args(self._bundle.manifest.target, LimitArgs(length, slots, total, built.kv_cache_dtype))
        limits = limits if built.max_total_tokens else limits.without_pool()
        return self._deployment(engines.record.target_backend, limits, engines)

    def _engines_to_build(self, backend: str) -> list[EngineSet]:
        return engines_to_build(self._bundle, self._machine, self._machine.tensorrts[0], backend, self._limits)

    def _faults(self, backend: str, wanted: LimitArgs) -> list[tuple[EngineSet, list[str]]]:
        assert self._machine.gpu is not None
        versions, sm = {trt.flavour: trt.version for trt in self._machine.tensorrts}, self._machine.gpu.sm
        sets = [engines for engines in self._built if engines.record.target_backend == backend]
        return [(engines, engines.faults(self._bundle, versions, sm, wanted)) for engines in sets]

    def _fitting_engines(self, backend: str) -> EngineSet | None:
        """Find the newest engines that fit. They may have an int8 cache if one is asked for, or would be chosen now."""
        for dtype in dict.fromkeys([self._limits(has_our_kernels=True).kv_cache_dtype, self._args.kv_cache_dtype]):
            for engines, faults in self._faults(backend, replace(self._wanted, kv_cache_dtype=dtype)):
                if not faults:
                    return engines
        return None

    def _why_no_engines(self, backend: str) -> str:
        wanted, folder = self._wanted, self._bundle.folder
        flags = {"--max-model-len": wanted.max_model_len, "--max-num-seqs": wanted.max_num_seqs}
        flags |= {"--max-total-tokens": wanted.max_total_tokens}
        flags |= {"--tensor-parallel-size": self._bundle.manifest.ranks if self._bundle.whole else None}
        named = flags | {"--target-backend": backend, "--kv-cache-dtype": wanted.kv_cache_dtype}
        words = [f"{flag} {value}" for flag, value in named.items() if value not in (None, "tensorrt", "auto")]
        command = " ".join(["dflash-trt build", shlex.quote(str(folder)), *words])
        reasons = [f"{engines.folder.name}: {'; '.join(faults)}" for engines, faults in self._faults(backend, wanted)]
        found = f" that fit ({' | '.join(reasons)})" if reasons else ""
        return f"{folder} has no {backend} engines{found}. Run `{command}`."

    def _footprint_of(self, deployment: Deployment) -> Footprint:
        has_pool = bool(deployment.limits.max_total_tokens)
        return replace(self._footprint, has_our_kernels=has_pool or not self._footprint.is_on_a_gpu)

    def _fits(self, plan: MemoryPlan) -> bool:
        """Whether there is room. On a CPU, running out would get the process killed, with no message."""
        needed = plan.total_bytes if self._footprint.is_on_a_gpu else plan.weights_bytes + plan.caches_bytes
        return needed <= self._machine.memory


def _obstacles(backend: str, manifest: Manifest, machine: Machine) -> list[str]:
    found = machine.obstacles(backend)
    if backend in ("onnxruntime", "trtllm") and manifest.ranks > 1:
        found.append("it has only one rank: use --backend torch, or leave out --tensor-parallel-size")
    if backend == "onnxruntime" and manifest.dtype == "bfloat16":
        found.append("it has no bfloat16 kernels for the CPU: export with --dtype float32, or use --backend torch")
    return found
