"""Checkpoints whose files are damaged, or change while they are being read."""

import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_trt import DFlashError, export_bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.startup import exporting
from tests.support.pairs import copy_pair

WEIGHTS = "model.safetensors"


def cut(path):
    os.truncate(path, 100)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))


def replace(path):
    """Only its identity tells the new file from the old."""
    shutil.copy2(path, path.with_suffix(".new")).replace(path)


def changed(path):
    return pytest.raises(DFlashError, match=f"^{re.escape(str(path))} was changed")


@pytest.mark.parametrize("change", [overwrite, replace, os.remove, cut])
def test_a_changed_file_is_named_and_what_was_read_from_it_stays(tmp_path, change):
    target = copy_pair("qwen3", tmp_path) / "target"
    checkpoint = Checkpoint(target)
    norm = checkpoint.tensor("model.norm.weight")
    before = norm.clone()
    change(target / WEIGHTS)
    with changed(target / WEIGHTS):
        checkpoint.tensor("lm_head.weight")
    assert torch.equal(norm, before)


@pytest.mark.parametrize(
    ("step", "name", "change"),
    [
        ("write_expected", f"target/{WEIGHTS}", overwrite),
        ("check_export", f"drafter/{WEIGHTS}", replace),
        ("check_export", "target/tokenizer.json", cut),
    ],
)
def test_no_bundle_comes_of_files_that_change_during_the_export(tmp_path, monkeypatch, step, name, change):
    pair, real = copy_pair("qwen3", tmp_path), getattr(exporting, step)
    monkeypatch.setattr(exporting, step, lambda *arguments: change(pair / name) or real(*arguments))
    with changed(pair / name):
        export_bundle(pair / "target", pair / "drafter", tmp_path / "bundle", dtype="float32")
    assert list(tmp_path.iterdir()) == [pair]


def test_tensors_are_read_as_their_library_reads_them(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    dtypes = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float8_e4m3fn, torch.bfloat16, torch.float32)
    tensors = {f"{d} {shape}": (9 * torch.rand(shape)).to(d) for d in dtypes for shape in ((), (0, 2), (3, 5))}
    save_file(tensors, tmp_path / WEIGHTS, {"format": "pt"})
    checkpoint = Checkpoint(tmp_path)
    for name, expected in load_file(tmp_path / WEIGHTS).items():
        found = checkpoint.tensor(name)
        assert found.dtype == expected.dtype and torch.equal(found.float(), expected.float())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: data[:-1],
        lambda data: bytes(len(data)),
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b"[272,64]", b"[272,65]"),
        lambda data: data.replace(b'"shape"', b'"shapy"'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    path = copy_pair("qwen3", tmp_path) / "target" / WEIGHTS
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DFlashError, match=f"{WEIGHTS} is cut off or damaged"):
        Checkpoint(path.parent).tensor("lm_head.weight")
