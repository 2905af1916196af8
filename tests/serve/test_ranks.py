"""Several ranks as real processes: a mixed load, and what becomes of them when one is lost."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dflash_trt import Options, load
from tests.support.effort import examples
from tests.support.pairs import recorded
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
        (follower,) = (first := psutil.Process(server.process.pid)).children()
        addresses = {own.laddr.ip for process in (first, follower) for own in process.net_connections()}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, range(examples(30))))
        server.wait_for_load(0)
        last = server.send("/v1/completions", ENDLESS | {"max_tokens": 200})
        server.wait_for_load(1)
        server.process.terminate()
        assert json.loads(last.getresponse().read())["usage"]["completion_tokens"] == 200
        assert (server.process.wait(30), has_gone(follower), addresses) == (0, True, {"127.0.0.1"})


@pytest.mark.parametrize(("blow", "reason"), [(signal.SIGKILL, "has ended"), (signal.SIGSTOP, "has not answered")])
@pytest.mark.exhaustive(but=["9-has ended"])
def test_when_a_rank_is_lost_every_client_is_told_and_all_end(exported, blow, reason):
    with serving(exported(), *FLAGS) as server:
        (follower,) = psutil.Process(server.process.pid).children()
        waiting = [server.send("/v1/completions", ENDLESS) for _ in range(5)]
        server.wait_for_load(3, 2)
        follower.send_signal(blow)
        for response in (connection.getresponse() for connection in waiting):
            assert response.status == 500 and f"Rank 1 {reason}" in response.read().decode()
        assert server.process.wait(30) == 1 and has_gone(follower) and "Traceback" not in server.log.read_text()


def test_killing_the_first_rank_leaves_no_orphan(exported):
    with serving(exported(), *FLAGS) as server:
        (follower,) = psutil.Process(server.process.pid).children()
        connection = server.send("/v1/completions", ENDLESS)
        server.wait_for_load(1)
        server.process.kill()
        wait_until(lambda: has_gone(follower), 10)
        connection.close()
