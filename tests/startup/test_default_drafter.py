"""Which drafter a model gets that is run by its name, when one cannot be had, and what `inspect` says of it."""

import json
import shutil

import pytest
import torch

from dflash_trt import DFlashError, load
from dflash_trt.base.errors import DiskError
from dflash_trt.checkpoints import known
from dflash_trt.startup import preparing
from dflash_trt.startup.args import EngineArgs
from dflash_trt.startup.bundle_cache import CachedBundle, Variant
from tests.support.pairs import HYBRID, MTP, REFERENCE, edit_tensors


@pytest.fixture
def target(tmp_path, monkeypatch):
    """A checkpoint with an MTP head. Its known drafter is not there yet."""
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(known.DRAFTERS, "target", (str(tmp_path / "drafter"),))
    return shutil.copytree(REFERENCE / MTP / "target", tmp_path / "target")


@pytest.fixture
def drafter_taken(target, exported, monkeypatch):
    """Starts as far as the bundle. Any bundle stands in for the export's."""

    def export(model, output, draft, **_):
        drafts[shutil.copytree(bundle, output)] = draft

    bundle, drafts = exported(), {}
    monkeypatch.setattr("dflash_trt.startup.exporting.export_pair", export)
    return lambda **flags: drafts[preparing.bundle_for(target, EngineArgs(**flags)).folder]


def fetch_the_drafter(target):
    return shutil.copytree(REFERENCE / HYBRID / "drafter", target.parent / "drafter")


def test_a_cached_mtp_head_gives_way_once_the_drafter_can_be_had(target, drafter_taken):
    assert drafter_taken() == "mtp"
    drafter = fetch_the_drafter(target)
    assert drafter_taken() == str(drafter)


def test_what_is_cached_serves_if_a_better_export_fails(target, drafter_taken, monkeypatch, caplog):
    def fail(*_, **__):
        raise DiskError("The disk is full.")

    assert drafter_taken() == "mtp"
    drafter = fetch_the_drafter(target)
    monkeypatch.setattr("dflash_trt.startup.exporting.export_pair", fail)
    assert drafter_taken() == "mtp" and "disk is full" in caplog.text
    with pytest.raises(DiskError):
        drafter_taken(draft=drafter)


def test_a_drafter_or_a_head_that_cannot_be_read_is_passed_over(target, drafter_taken):
    (fetch_the_drafter(target) / "mask_embedding.pt").write_text("damaged")
    assert drafter_taken() == "mtp"
    without_scales = "mtp.fc.weight"
    edit_tensors(
        target, lambda tensors: tensors.update({without_scales: tensors[without_scales].to(torch.float8_e4m3fn)})
    )
    assert drafter_taken() is None
    assert drafter_taken(draft_window=64) is None


def test_inspect_refuses_a_head_that_is_not_there(run):
    assert "no `mtp.` tensors" in run("inspect", REFERENCE / HYBRID / "target", "--draft", "mtp", status=1).stderr


def test_inspect_describes_a_cached_model_whose_download_is_gone(run, target, exported, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = shutil.copytree(exported(), CachedBundle.of("someone/tuned", Variant(), "float32").folder)
    monkeypatch.setattr(CachedBundle, "is_called", lambda cached, names: cached.folder == folder)
    assert json.loads(run("inspect", "someone/tuned", "--json").stdout)["deployment"]["refusal"] is None


@pytest.mark.parametrize("given", [{"quantize": "int3"}, {"draft_window": "256"}, {"max_model_len": 64.5}])
def test_a_wrong_argument_of_load_is_named(target, given):
    with pytest.raises(DFlashError, match=next(iter(given))):
        load(target, **given)
