"""Models from the hub's cache, laid out by huggingface-hub's own functions and read with no network."""

import hashlib
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import SafetensorsRepoMetadata
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from transformers import AutoModelForCausalLM

from dflash_trt import DFlashError, Options, export_bundle, load
from dflash_trt.checkpoints.checkpoint import Checkpoint
from tests.support.pairs import REFERENCE, recorded

MODEL, COMMIT = "someone/sharded", "0123456789" * 4
PAIR = REFERENCE / "qwen3"


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of a sharded model in an offline cache, whose shards lie in the cache's shared store."""
    saved = shutil.copytree(PAIR / "target", tmp_path / "saved", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(PAIR / "target").save_pretrained(saved, max_shard_size="300KB")
    cache = tmp_path / "hub"
    storage = cache / file_download.repo_folder_name(repo_id=MODEL, repo_type="model")
    (storage / "blobs").mkdir(parents=True)
    file_download._cache_commit_hash_for_specific_revision(str(storage), "main", COMMIT)
    for path in saved.iterdir():
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        blob = str(shutil.copy(path, storage / "blobs" / digest))
        pointer = Path(file_download._get_pointer_path(str(storage), COMMIT, path.name))
        pointer.parent.mkdir(parents=True, exist_ok=True)
        file_download._create_symlink(blob, str(pointer), new_blob=True)
        if path.suffix == ".safetensors":
            size = path.stat().st_size
            assert publish_blob_to_shared_store(blob_path=blob, xet_hash=digest, cache_dir=cache, expected_size=size)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return pointer.parent


def test_a_sharded_model_exports_by_its_id(snapshot, tmp_path):
    shards = list(snapshot.glob("*.safetensors"))
    assert len(shards) > 1 and all(shard.resolve().parents[1] == tmp_path / "hub" / "blobs" for shard in shards)
    bundle, row = export_bundle(MODEL, PAIR / "drafter", tmp_path / "bundle", dtype="float32"), recorded("qwen3")[0]
    with load(bundle, speculation="chain") as engine:
        assert engine.generate(row["prompt"], Options(max_new_tokens=48)).token_ids == row["token_ids"]


def test_a_shard_that_links_out_of_the_cache_is_refused(snapshot, tmp_path):
    shard = next(snapshot.glob("*.safetensors"))
    shard.unlink()
    shard.symlink_to(tmp_path / "saved" / shard.name)
    with pytest.raises(DFlashError, match="not a path inside"):
        export_bundle(MODEL, PAIR / "drafter", tmp_path / "bundle")


@pytest.mark.parametrize("absent", ["tokenizer*", "model*", "model-00002*"])
def test_files_that_were_never_fetched_are_not_blamed_on_the_model(snapshot, tmp_path, absent):
    for path in snapshot.glob(absent):
        path.unlink()
    with pytest.raises(DFlashError, match="hub may be unreachable"):
        export_bundle(MODEL, PAIR / "drafter", tmp_path / "bundle")


def test_a_revision_is_run_by_name_and_cached_apart(snapshot, run, tmp_path, monkeypatch):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))
    file_download._cache_commit_hash_for_specific_revision(str(snapshot.parents[1]), "v1", COMMIT)
    flags = ("Hi", "--speculation", "off", "--max-new-tokens", 4)
    assert run("generate", MODEL, *flags, "--revision", "v1").stdout == run("generate", MODEL, *flags).stdout
    assert len(list((tmp_path / "cache" / "bundles").glob("sharded-*"))) == 2
    for command in ("inspect", "serve", "chat", "verify"):
        assert "cannot be fetched" in run(command, MODEL, "--revision", "v2", status=1).stderr


def test_the_names_in_a_single_file_are_read_without_downloading_it(snapshot, monkeypatch):
    def metadata(repo_id, *, revision):
        assert (repo_id, revision) == (MODEL, COMMIT)
        return SafetensorsRepoMetadata(None, False, {"mtp.layers.0.input_layernorm.weight": "model.safetensors"}, {})

    for path in snapshot.glob("model*"):
        path.unlink()
    monkeypatch.setattr("huggingface_hub.get_safetensors_metadata", metadata)
    assert Checkpoint(MODEL).has_an_mtp_head()
