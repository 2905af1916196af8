"""Large tables that a GPU reads from the host's memory."""

from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from dflash_trt.base import device


def test_a_table_is_pinned_where_it_lies_unless_that_is_a_file(tmp_path, monkeypatch):
    registered = set()
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: registered.add(address) or 0, cudaHostUnregister=registered.remove
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    table = torch.arange(4096, dtype=torch.int32)
    assert device._pinned(table) is table and registered == {table.data_ptr()}
    save_file({"table": table.clone()}, path := tmp_path / "table.safetensors")
    for mapped in (load_file(path)["table"], torch.from_numpy(np.memmap(path, np.uint8, "c"))):
        pinned = device._pinned(mapped)
        assert pinned.data_ptr() in registered - {mapped.data_ptr()} and torch.equal(pinned, mapped)
    del table, pinned
    assert not registered
