import gc
import os
import shutil

import pytest
import torch
from _pytest import runner
from filelock import FileLock
from hypothesis import settings

from dflash_trt import export_bundle
from dflash_trt.base.device import CaptureError
from dflash_trt.base.files import fingerprint
from tests.support.effort import is_wanted
from tests.support.interpreter import use_the_interpreter
from tests.support.pairs import REFERENCE, drafter_in
from tests.support.traces import keep_traces

# Tests run two at a time, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if not torch.cuda.is_available():
    use_the_interpreter()
gc.set_threshold(50_000, 20, 100)  # with torch and Transformers loaded, each full collection takes half a second

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Run a test as pytest does, below one huge frame.

    CPython keeps frames in chunks of 16 kB, and maps and unmaps one whenever a call crosses a chunk's end. That is a
    tenth of the time that tracing takes. A frame that needs a large chunk leaves room in it for all those above.
    """
    return runner.pytest_runtest_protocol(item, nextitem)


pytest_runtest_protocol.__code__ = pytest_runtest_protocol.__code__.replace(co_stacksize=1 << 15)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory, pytestconfig):
    keep_traces(pytestconfig.cache.mkdir("traces"))
    os.environ["DFLASH_TRT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_capture_has_failed(monkeypatch):
    """Or a later test's command would start again in place of the test's own process."""
    monkeypatch.setattr(CaptureError, "has_occurred", False)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A reference pair's bundle, exported once for all workers and not to be changed."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def export(name="qwen3", dtype="float32", **options):
        given = sorted((key, value) for key, value in options.items() if value is not None)
        folder = shared / "bundles" / fingerprint(dtype, repr(given)) / name
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                options.setdefault("draft", drafter_in(REFERENCE / name))
                export_bundle(REFERENCE / name / "target", output=folder, dtype=dtype, **options)
        return folder

    return export


@pytest.fixture
def own_bundle(exported, tmp_path):
    """A copy that a test may change."""

    def copy(name="qwen3", **options):
        return shutil.copytree(exported(name, **options), tmp_path / f"bundle-{name}")

    return copy


@pytest.fixture
def run():
    """Run the command line in this process. Any exception but an exit would be a traceback, and fails."""
    from click.testing import CliRunner

    from dflash_trt.base.progress import log
    from dflash_trt.cli.main import cli

    def invoke(*arguments, status=0, stdin=None):
        result = CliRunner().invoke(cli, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    yield invoke
    log.handlers.clear()
    log.setLevel("NOTSET")
