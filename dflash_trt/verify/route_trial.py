"""Which form of attention to build. The drafter is small and has all of it, so it is built and run in each form."""

import math
import tempfile
from pathlib import Path

import torch

from dflash_trt.backends.tensorrt.backend import TensorRtBackend
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.bundle.engine_sets import EngineRecord
from dflash_trt.bundle.manifest import EXPECTED, TABLES, Bundle
from dflash_trt.decode.drafting import embedded_block
from dflash_trt.engines.build import build_graphs
from dflash_trt.ops import trials
from dflash_trt.runtime.loading import read_tensors
from dflash_trt.verify.expected import CONTEXT, TOLERANCES, relative_error

TIMED_LENGTH = 4096


def builds_by_speed(bundle: Bundle, records: list[EngineRecord], device: torch.device) -> list[EngineRecord]:
    """The records that give the stored results, the fastest first.

    They stay as given, with the plugin first, if there is no drafter to try. So they do for a target with experts,
    where the plugin saves far more than attention takes.
    """
    if len(records) == 1 or not bundle.manifest.drafter or bundle.manifest.target.experts:
        return records
    seconds: dict[str, tuple[float, EngineRecord]] = {}
    for record in records:
        if record.kv_inject in seconds:  # the plugin has worked in its better form, and both run the same kernels
            continue
        try:
            seconds[record.kv_inject] = _trial(bundle, record, device), record
            log.info("With %s, the drafter takes %.2f ms.", record.attention, seconds[record.kv_inject][0] * 1e3)
        except Exception as error:  # TensorRT, Triton and a C compiler can each fail in their own way
            log.warning("Leaving out %s: %.300s", record.attention, error)
    if not seconds:
        raise DFlashError("No form of attention works with this TensorRT; see above. Use --backend torch.")
    return [record for _, record in sorted(seconds.values(), key=lambda entry: entry[0])]


def _trial(bundle: Bundle, record: EngineRecord, device: torch.device) -> float:
    manifest, expected, tables = bundle.manifest, read_tensors(bundle.path(EXPECTED)), read_tensors(bundle.path(TABLES))
    with tempfile.TemporaryDirectory(dir=bundle.folder, prefix=".trial") as folder:
        engines = build_graphs(bundle, record, ["drafter"], Path(folder))
        backend = TensorRtBackend(manifest, engines, device, cuda_graphs=False, graphs=["drafter"])
    assert manifest.drafter is not None
    tokens = [int(expected["tokens"][CONTEXT])] + [manifest.drafter.mask_token_id] * (manifest.drafter.block_size - 1)
    with backend.active():
        block = embedded_block(tables, torch.tensor([tokens])).to(device, backend.dtype)
        taps = expected["taps"][None, :CONTEXT].to(device, backend.dtype)
        position, count = torch.tensor([[0], [CONTEXT]], device=device)
        length, state = min(TIMED_LENGTH, record.limits.max_model_len), backend.new_state("drafter", 1)
        inputs = (taps, position, count, block, torch.arange(max(64, length + len(tokens)), device=device))
        hidden = backend.run("drafter", inputs, state.tensors(slice(1)))[0][0]
        if not (error := relative_error(hidden, expected["draft_hidden"])) <= TOLERANCES[manifest.dtype]:
            raise DFlashError(f"its results are {f'off by {error:.2g}' if math.isfinite(error) else 'not finite'}.")
        position.fill_(max(0, length - CONTEXT))
        return trials.seconds(lambda: backend.run("drafter", inputs, state.tensors(slice(1))))
