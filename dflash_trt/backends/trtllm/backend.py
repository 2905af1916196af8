"""A TensorRT-LLM engine as the target, driven directly: prefill chunks and chains are both context requests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from dflash_trt.backends.tensorrt.backend import TensorRtBackend
from dflash_trt.backends.trtllm.library import TAPS_OUTPUT, TRTLLM_FOLDER, import_trtllm
from dflash_trt.backends.verifier import NO_PICTURES, PictureRows, Verifier
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import mapped, read_json_object
from dflash_trt.base.validation import Foreign, checked
from dflash_trt.bundle.engine_sets import EngineSet
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.cache.stores import JUNK_ROWS
from dflash_trt.engines.dtypes import torch_dtype
from dflash_trt.models.settings import Positions
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.ops.tree.layout import Path, Tree

_REBUILD = "Run `dflash-trt build --target-backend trtllm` again."


class _PluginConfig(Foreign):
    tokens_per_block: Positions
    # The builder turns these off with no more than a warning, and the engine then ignores its cache.
    remove_input_padding: Literal[True]
    context_fmha: Literal[True]
    use_paged_context_fmha: Literal[True]


class _BuildConfig(Foreign):
    max_seq_len: Positions
    plugin_config: _PluginConfig


class _EngineConfig(Foreign):
    build_config: _BuildConfig


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy an input to the device. Only those named host_* stay behind, since the engine reads them on the CPU."""
    return tensor.to(device)


class PagedCache:
    """The pool [pages, layers, 2, kv heads, page size, head size], and the pages that each slot owns."""

    def __init__(
        self, settings: TargetSettings, slots: int, pages: int, page_size: int, backend: TensorRtBackend
    ) -> None:
        shape = (slots * pages, settings.layers, 2, settings.kv_heads, page_size, settings.head_size)
        # The kernels mask a page's unused rows by multiplying by zero, so those must be finite.
        self.pool = torch.zeros(shape, dtype=backend.dtype, device=backend.device)
        self.pages = torch.arange(slots * pages).view(slots, pages)

    def offsets(self, slots: slice) -> Tensor:
        """Give where each page's K and V start, as int32 [1, B, 2, pages], counted in slabs of one layer's K."""
        keys = self.pages[slots] * (2 * self.pool.shape[1])
        return torch.stack([keys, keys + 1], dim=1)[None].int()

    def can_rewind(self, num_cached: int, length: int) -> bool:
        return True

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        """Give the whole pages that hold those rows. A slot's pages are adjacent."""
        first, size = int(self.pages[place, 0]), self.pool.shape[4]
        return [self.pool[first + start // size : first + -(-end // size)]]

    def point(self, slot: int, length: int) -> list[Tensor]:
        return []

    def by_slot(self) -> list[Tensor]:
        return [self.pages]

    def set_block_table(self, slot: int, pages: list[int]) -> None:
        """Do nothing, since the scheduler takes this for a dense cache."""

    def restart(self, slot: int, num_cached: int, source: int, length: int) -> None:
        if source != slot:
            self.pool[self._rows(slot, 0, length)] = self.pool[self._rows(source, 0, length)]
        capacity = self.pages.shape[1] * self.pool.shape[4]
        self.pool[self._rows(slot, length, min(max(length, num_cached + JUNK_ROWS), capacity))] = 0

    def swap(self, first: int, second: int, num_cached: int) -> None:
        self.pages[[first, second]] = self.pages[[second, first]]

    def _rows(self, slot: int, start: int, end: int) -> tuple[Any, ...]:
        rows, size = torch.arange(start, end), self.pool.shape[4]
        return self.pages[slot, rows // size], slice(None), slice(None), slice(None), rows % size


class TrtLlmBackend(TensorRtBackend):
    def __init__(
        self, manifest: Manifest, engines: EngineSet, limits: Limits, device: torch.device, graphs: Sequence[str]
    ) -> None:
        # Its lengths become kernel arguments, which a CUDA graph would freeze.
        graphs = [graph for graph in graphs if graph != "target"]
        super().__init__(manifest, engines, limits, device, cuda_graphs=False, graphs=graphs)
        # A context request is causal. The engine is built for chains of the usual depth, and gives no other logits.
        self.capabilities = replace(
            self.capabilities, verifies_trees=False, longest_chain=manifest.depth + 1, scores_prompts=False
        )

    @property
    def description(self) -> str:
        return f"trtllm with {super().description}"

    def verifier(self, slots: int) -> Verifier:
        return TrtLlmVerifier(self, slots)


class TrtLlmVerifier(Verifier):
    min_rows = 1
    state: PagedCache

    def __init__(self, backend: TensorRtBackend, slots: int) -> None:
        self._backend, self._settings = backend, backend.manifest.target
        path = backend.engine_set.path(f"{TRTLLM_FOLDER}/config.json")
        try:
            build = checked(_EngineConfig, read_json_object(path), path).build_config
        except DFlashError as error:
            raise DFlashError(f"{error} {_REBUILD}") from None
        if build.max_seq_len < backend.limits.cache_rows:
            raise DFlashError(f"{path}: `max_seq_len` is below the length in the engines' record. {_REBUILD}")
        self._max_length, page_size = build.max_seq_len, build.plugin_config.tokens_per_block
        self.state = PagedCache(self._settings, slots, -(-self._max_length // page_size), page_size, backend)

        verified, device = slots * (backend.manifest.depth + 1), backend.device
        self._logits = torch.empty(verified, self._settings.vocab_size, device=device)
        most_rows = max(backend.limits.prefill_rows, verified)
        self._taps = torch.empty(most_rows, backend.manifest.tap_width, dtype=backend.dtype, device=device)
        self._fixed = self._fixed_inputs(slots)
        with mapped(path.with_name("rank0.engine")) as data:
            self._session = import_trtllm("runtime").Session.from_serialized_engine(data)
        self._check_tensors()

    def prefill(
        self,
        slots: slice,
        tokens: Tensor,
        position: Tensor,
        count: Tensor,
        span: Tensor,
        wants_logits: bool,
        committed: int | None = None,
        pictures: PictureRows = NO_PICTURES,
    ) -> tuple[Tensor | None, Tensor]:
        logits, taps = self._run(self._inputs(slots, position.tolist(), tokens, last_rows=count.tolist()))
        return logits if wants_logits else None, taps.unflatten(0, tokens.shape)

    def step(
        self, tree: Tree, position: Tensor, span: Tensor, placement: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        logits, taps = self._run(self._inputs(slice(len(position)), position.tolist(), tree.tokens))
        return logits.unflatten(0, tree.tokens.shape), taps.unflatten(0, tree.tokens.shape)

    def logits(self, hidden: Tensor) -> Tensor:
        """Give the step's result as it is, since the engine has the head in it."""
        return hidden

    def commit(self, position: Tensor, path: Path) -> None:
        """Do nothing: a chain's rows are in place, and the next step's start leaves out those that were rejected."""

    def _fixed_inputs(self, slots: int) -> dict[str, Tensor]:
        layers, indirection = self._settings.layers, torch.zeros(slots, 1, self._max_length, dtype=torch.int32)
        return {
            "host_kv_cache_pool_pointers": torch.tensor([[self.state.pool.data_ptr(), 0]]),
            "host_kv_cache_pool_mapping": _int32([[0, layer] for layer in range(layers)]),
            "host_max_attention_window_sizes": _int32([self._max_length] * layers),
            "host_sink_token_length": _int32([0]),
            "host_runtime_perf_knobs": torch.full((16,), -1),
            "host_context_progress": torch.tensor([0]),
            "cache_indirection": upload(indirection, self._backend.device),
        }

    def _inputs(
        self, slots: slice, starts: list[int], tokens: Tensor, last_rows: list[int] | None = None
    ) -> dict[str, Tensor]:
        """Give the inputs for tokens [B, T] that follow `starts` cached ones in each slot. Rollback is a smaller start.

        Logits are asked for every row, or for each slot's row `last_rows`, counted from 1.
        """
        batch, rows = tokens.shape
        new, totals = _int32([rows] * batch), _int32([start + rows for start in starts])
        offsets = self.state.offsets(slots)
        wanted = [slot * rows + row for slot, row in enumerate(last_rows)] if last_rows else range(1, batch * rows + 1)
        on_device = {
            "input_ids": tokens.flatten().int(),
            "position_ids": _int32([start + row for start in starts for row in range(rows)]),
            "last_token_ids": _int32(wanted),
            "context_lengths": new,
            "sequence_length": totals,
            "kv_cache_block_offsets": offsets,
        }
        return {
            **self._fixed,
            **{name: upload(tensor, self._backend.device) for name, tensor in on_device.items()},
            "host_context_lengths": new,
            "host_past_key_value_lengths": totals,  # despite its name, with the new tokens
            "host_request_types": _int32([0] * batch),
            "host_kv_cache_block_offsets": offsets,
        }

    def _run(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits, taps = self._logits[: len(inputs["last_token_ids"])], self._taps[: len(inputs["input_ids"])]
        self._session.set_shapes(inputs)
        with self._backend.phases("target graph"):
            if not self._session.run(inputs, {"logits": logits, TAPS_OUTPUT: taps}, self._backend.stream_handle):
                raise RuntimeError("TensorRT-LLM failed to run the target; its log above says why.")
        return logits, taps

    def _check_tensors(self) -> None:
        """Refuse an engine whose tensors are not the expected ones, since it checks almost nothing itself."""
        engine = self._session.engine
        sample = self._inputs(slice(1), [0], torch.zeros(1, 1, dtype=torch.long))
        outputs = {"logits": self._logits, TAPS_OUTPUT: self._taps}
        expected = {name: (tensor.dtype, tensor.dim()) for name, tensor in (sample | outputs).items()}
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        found = {
            name: (torch_dtype(engine.get_tensor_dtype(name)), len(engine.get_tensor_shape(name))) for name in names
        }
        for name in sorted(found.keys() | expected.keys()):
            fits = found.get(name) == expected.get(name)
            if not fits or (name in outputs and engine.get_tensor_shape(name)[1] != outputs[name].shape[1]):
                raise DFlashError(
                    f"The TensorRT-LLM engine's tensor `{name}` has the type and rank {found.get(name)} where "
                    f"{expected.get(name)} is expected, or another width. {_REBUILD}"
                )


def _int32(values: Sequence[Any]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)
