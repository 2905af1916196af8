"""The main commands on a tiny pair, in one process that must be in a network namespace with only loopback."""

import gc
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from dflash_trt.cli.main import cli
from tests.support.namespace import bring_up_loopback
from tests.support.pairs import REFERENCE
from tests.support.serving import Server, wait_until
from tests.support.traces import keep_traces

PORT = 8000


def run(*arguments):
    assert not cli(list(map(str, arguments)), standalone_mode=False)  # which gives the status of a failure


def ask_and_stop(statuses):
    def is_ready():
        with suppress(OSError):
            return server.fetch("/health")[0] == 200

    server = Server(None, PORT, None)
    try:
        wait_until(is_ready, 300)
        statuses.append(server.fetch("/v1/completions", {"prompt": "Hello", "max_tokens": 4})[0])
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def main(prompts):
    bring_up_loopback()
    target, drafter, short = REFERENCE / "qwen3/target", REFERENCE / "qwen3/drafter", ("--max-new-tokens", 8)
    small, statuses = ("--max-model-len", 128, "--max-num-seqs", 1), []
    with tempfile.TemporaryDirectory() as empty:
        keep_traces(Path(empty))  # which only makes tracing quicker
        run("export", "--model", target, "--draft", drafter, "--output", "bundle")
    run("generate", "bundle", "Hello", *short, *small, "--speculation", "chain")
    one_prompt = ("--prompts", prompts, "--max-samples", 1, "--baselines", "transformers")
    run("bench", "bundle", *one_prompt, *short, *small, "--speculation", "chain", "--output", "report")
    run("train", "--model", target, "--prompts", prompts, *short, "--epochs", 1, "--output", "drafter")
    run("build", "bundle", "--sm", 89, *small)
    threading.Thread(target=ask_and_stop, args=[statuses], daemon=True).start()
    run("serve", "bundle", "--port", PORT, *small, "--speculation", "off", "--tensor-parallel-size", 2)
    assert statuses == [200]


if __name__ == "__main__":
    gc.set_threshold(50_000, 20, 100)  # as the command line does
    main(sys.argv[1])
