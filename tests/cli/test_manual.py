"""The manual's commands and examples run, with a tiny pair in place of SmolLM2, and its links lead somewhere."""

import re
import shlex
import subprocess
from importlib.metadata import metadata

import pytest

from dflash_trt.bundle.manifest import Bundle
from dflash_trt.cli import demo
from tests.support.pairs import REFERENCE, ROOT
from tests.support.serving import serving
from tests.support.stand_ins import tensorrt

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TARGET, DRAFTER = (str(REFERENCE / "qwen3" / side) for side in ("target", "drafter"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_readmes_commands(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    tiny, ran = {demo.TARGET: TARGET, str(demo.DRAFTER.relative_to(ROOT)): DRAFTER}, set()
    for line in "".join(blocks("README.md", "sh")).splitlines():
        program, *words = (tiny.get(word, word) for word in shlex.split(line, comments=True))
        if program == "make":
            subprocess.run([program, "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        elif program == "pip":
            assert set(words[-1].strip(".[]").split(",")) <= set(metadata("dflash-trt").get_all("Provides-Extra"))
        elif words[0] == "serve":
            with serving(*words[1:]) as server:
                assert server.fetch("/health")[0] == 200
        else:
            run(*words)
        ran.add(words[0])
    assert ran >= {"demo", "test", "export", "build", "verify", "generate", "bench", "serve", "train"}
    assert list(tmp_path.glob("my-bundle/engines/*/target.engine")) and (tmp_path / "my-drafter/config.json").exists()
    assert Bundle.open("my-bundle").manifest.dtype == "bfloat16"


def test_the_python_example(capsys):
    exec(blocks("docs/python.md", "python")[0].replace(demo.TARGET, TARGET), {})
    assert len(capsys.readouterr().out) > 32


def test_the_demo_reuses_its_bundle_and_no_other(run, tmp_path, monkeypatch, own_bundle):
    monkeypatch.setattr(demo, "TARGET", TARGET)
    monkeypatch.setattr(demo, "DRAFTER", DRAFTER)
    assert "Reusing" in run("demo", "--output", own_bundle()).stderr
    assert "another model" in run("demo", "--output", own_bundle("llama"), status=1).stderr


def test_the_demo_goes_on_where_engines_cannot_be_built(run, monkeypatch, own_bundle):
    monkeypatch.setattr(demo, "TARGET", TARGET)
    tensorrt.install(monkeypatch, version="10.0.1")
    result = run("demo", "--output", own_bundle())
    assert "Using torch. TensorRT 10.0.1" in result.stderr and "Running on torch" in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{path}#{anchor}"
