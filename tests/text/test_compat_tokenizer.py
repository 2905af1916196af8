"""A checkpoint whose main tokenizer needs remote code, and which has an ordinary one in a folder beside it."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.startup.bundle_cache import CachedBundle, Variant, target_identity
from tests.support.chat_models import END, VOCAB_SIZE
from tests.support.pairs import REFERENCE

TEMPLATE = "{{ messages[0].content }}, says the plain one"


@pytest.fixture
def target(tmp_path):
    folder = shutil.copytree(REFERENCE / "qwen3" / "target", tmp_path / "target")
    (compat := folder / "tokenizer-compat").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).rename(compat / name)
    (compat / "chat_template.jinja").write_text(TEMPLATE)
    remote = {"tokenizer_class": "Remote", "auto_map": {"AutoTokenizer": ["remote.Remote", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(remote))
    (folder / "tokenizer.model").write_text("IQ== 0\n")
    for place in (folder, compat):
        (place / "remote.py").write_text("raise SystemExit")
    return folder


def test_the_tokenizer_and_its_template_come_from_that_folder(target):
    checkpoint = Checkpoint(target)
    tokenizer = checkpoint.tokenizer(VOCAB_SIZE)
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "Hi"}], {})) == "Hi, says the plain one"
    assert END in checkpoint.stop_token_ids(tokenizer)


def test_a_folder_that_holds_no_tokenizer_is_passed_over(tmp_path):
    folder = shutil.copytree(REFERENCE / "qwen3" / "target", tmp_path / "target")
    (folder / "tokenizer-compat").mkdir()
    assert Checkpoint(folder).tokenizer(VOCAB_SIZE).template_source == (folder / "chat_template.jinja").read_text()


def test_it_is_downloaded_without_any_code(target, tmp_path, monkeypatch):
    (snapshot := tmp_path / "abc123").mkdir()
    names = [path.relative_to(target).as_posix() for path in target.rglob("*.*")]

    def download(_, revision, **patterns):
        for name in filter_repo_objects(names, **patterns):
            (snapshot / name).parent.mkdir(exist_ok=True)
            shutil.copy(target / name, snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: shutil.copy(target / name, snapshot))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert Checkpoint("someone/model").tokenizer(VOCAB_SIZE).template_source == TEMPLATE
    assert not list(snapshot.rglob("*.py"))


def test_a_change_in_it_outdates_the_cached_bundle(target):
    bundle, identity = CachedBundle.of(str(target), Variant(), "float32"), target_identity(str(target))
    (target / "tokenizer-compat" / "chat_template.jinja").write_text(TEMPLATE + "!")
    changed = CachedBundle.of(str(target), Variant(), "float32")
    assert changed != bundle and changed.folder.stem == bundle.folder.stem
    assert target_identity(str(target)) != identity
