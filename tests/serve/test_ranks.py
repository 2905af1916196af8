"""Several ranks as real processes: a mixed load, and what becomes of them when one is lost."""

import gc
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe
from pathlib import Path

import psutil
import pytest

from dflash_trt import Options, load
from dflash_trt.backends.ranks.group import TensorParallelGroup
from dflash_trt.backends.ranks.workers import ALIVE, WORKER_MODULE
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.bundle.shards import sharded
from tests.support.effort import examples
from tests.support.pairs import ROOT, models_of, recorded
from tests.support.serving import serving, wait_until

FLAGS = ("--tensor-parallel-size", 2, "--speculation", "tree", "--max-num-seqs", 3)
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 500, "ignore_eos": True, "temperature": 2}


def has_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_a_mixed_load_and_then_a_drain(exported):
    def ask(number):
        settings = {"temperature": number % 2, "seed": number}
        call = {"prompt": recorded("qwen3")[number % 4]["prompt_ids"], "max_tokens": 10 + number, **settings}
        if number % 5 == 4:
            server.send("/v1/completions", ENDLESS | {"stream": True}).close()
        expected = alone.generate(call["prompt"], Options(max_new_tokens=10 + number, raw=True, **settings))
        assert json.loads(server.fetch("/v1/completions", call)[1])["choices"][0]["text"] == expected.text

    with serving(exported(), *FLAGS) as server, load(exported(), speculation="off") as alone:
        (worker,) = (first := psutil.Process(server.process.pid)).children()
        addresses = {own.laddr.ip for process in (first, worker) for own in process.net_connections()}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, range(examples(30))))
        server.wait_for_load(0)
        last = server.send("/v1/completions", ENDLESS | {"max_tokens": 200})
        server.wait_for_load(1)
        server.process.terminate()
        assert json.loads(last.getresponse().read())["usage"]["completion_tokens"] == 200
        assert (server.process.wait(30), has_gone(worker), addresses) == (0, True, {"127.0.0.1"})


@pytest.mark.parametrize(("blow", "reason"), [(signal.SIGKILL, "has ended"), (signal.SIGSTOP, "has not answered")])
@pytest.mark.exhaustive(but=["9-has ended"])
def test_when_a_rank_is_lost_every_client_is_told_and_all_end(exported, blow, reason):
    with serving(exported(), *FLAGS) as server:
        (worker,) = psutil.Process(server.process.pid).children()
        waiting = [server.send("/v1/completions", ENDLESS) for _ in range(5)]
        server.wait_for_load(3, 2)
        worker.send_signal(blow)
        for response in (connection.getresponse() for connection in waiting):
            assert response.status == 500 and f"Rank 1 {reason}" in response.read().decode()
        assert server.process.wait(30) == 1 and has_gone(worker) and "Traceback" not in server.log.read_text()


def test_closing_ends_the_graphs_then_the_group_and_then_its_store(exported, monkeypatch):
    """A thread of gloo's that is left at the exit aborts the process, and NCCL stalls on a store that has gone."""

    def gloo_threads():
        return [path for path in Path("/proc/self/task").glob("*/comm") if "gloo" in path.read_text()]

    def abort(group):
        seen.append((len(backend.runner._kept), (store / "store").exists()))

    gc.collect()
    before, seen = gloo_threads(), []
    backend = models_of(sharded(Bundle.open(exported()), 2), "torch").backend
    store = Path(psutil.Process().children()[-1].cmdline()[-1])
    assert len(gloo_threads()) > len(before)
    backend.runner._kept.append("a graph")
    monkeypatch.setattr(TensorParallelGroup, "abort", abort)
    backend.close()
    assert seen == [(0, True)] and not store.exists() and set(gloo_threads()) <= set(before)


def test_ranks_that_have_met_take_no_stray_connection(exported):
    def ports_of(process):
        return {own.laddr for own in process.net_connections() if own.status == psutil.CONN_LISTEN}

    before = ports_of(first := psutil.Process())
    with load(exported(), tensor_parallel_size=2, speculation="off") as engine:
        ports = (ports_of(first) - before) | ports_of(first.children()[-1])
        assert len(ports) == 2
        for address in ports:
            with pytest.raises(TimeoutError):
                socket.create_connection(address, timeout=0.2).close()
        row = recorded("qwen3")[0]
        answer = engine.generate(row["prompt_ids"], Options(max_new_tokens=4, raw=True))
        assert list(answer.token_ids) == row["token_ids"][:4]


def test_killing_the_first_rank_leaves_no_orphan_and_no_file(exported):
    with serving(exported(), *FLAGS) as server:
        (worker,) = psutil.Process(server.process.pid).children()
        store = Path(worker.cmdline()[-1])
        connection = server.send("/v1/completions", ENDLESS)
        server.wait_for_load(1)
        server.process.kill()
        wait_until(lambda: has_gone(worker), 10)
        connection.close()
        assert not store.exists()


def test_a_rank_that_fails_just_before_the_first_has_gone_leaves_no_file(tmp_path):
    """A killed process closes its sockets one by one, so a sum can fail while the pipe is still open."""
    (store := tmp_path / "store").mkdir()
    ours, theirs = Pipe()
    command = [sys.executable, "-m", WORKER_MODULE, str(theirs.fileno()), store]
    with subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()]) as worker, ours:
        theirs.close()
        ours.send("what it cannot carry out")
        while ours.recv() == ALIVE:
            pass
        assert ours.recv() == ALIVE
    assert worker.returncode == 1 and not store.exists()
