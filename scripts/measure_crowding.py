"""How much a crowd of dear, stalling or leaving clients slows an ordinary request and /health.

    python scripts/measure_crowding.py MODEL [--seconds 20] [flags for `serve`]

For each kind of crowd it starts a server on 127.0.0.1, times it alone and then beside 32 such clients, and sends it
SIGTERM while they go on. The clients share the machine's cores with it. The model's context must hold 512 tokens.
"""

import argparse
import http.client
import json
import re
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil

HOST, CLIENTS = "127.0.0.1", 32
PAUSE_S, PATIENCE_S = 0.2, 120  # between a client's requests, and for a reply or the server's end
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASKED = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "temperature": 0}
ORDINARY = ASKED | {"max_tokens": 16, "ignore_eos": True}
FAILURES = (OSError, http.client.HTTPException)
Client = Callable[[int], object]  # one visit to a port, which gives how it ended


def fetch(port: int, path: str, *body: bytes, leaves: bool = False) -> int | str:
    """Send a body that is given in pieces. Give the status, once the reply has been read and dropped."""
    with closing(http.client.HTTPConnection(HOST, port, timeout=PATIENCE_S)) as connection:
        connection.request("POST" if body else "GET", path, body, {"content-length": str(sum(map(len, body)))})
        if leaves:
            time.sleep(PAUSE_S)
            return "left"
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        return response.status


def sending(path: str, fields: dict[str, object], leaves: bool = False) -> Client:
    """Make a client whose every request has a new salt, so that the server has nothing of it cached."""
    rest = json.dumps(fields).encode()[1:]
    return lambda port: fetch(port, path, b'{"cache_salt": "%d", ' % time.monotonic_ns(), rest, leaves=leaves)


def stalling(sent: bytes) -> Client:
    """Make a client that sends those bytes, and then waits for the server to close the connection."""

    def visit(port: int) -> str:
        with socket.create_connection((HOST, port), PATIENCE_S) as connection:
            connection.sendall(sent)
            return connection.recv(1 << 16)[9:12].decode() or "closed"

    return visit


def crowds() -> dict[str, Client]:
    chain = [f'r{index} ::= "a" r{index + 1}' for index in range(1000)]
    rules = ["root ::= r0", *chain, 'r1000 ::= "b"', *(f'w{index} ::= "c" r0' for index in range(20_000))]
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (56 << 20)}}
    history = [{"role": "user", "content": [picture]}, {"role": "assistant", "content": "So?"}, *ASKED["messages"]]
    scored = {"prompt": list(range(200)) * 2, "n": 16, "prompt_logprobs": 20, "max_tokens": 1}
    upload = f"POST {CHAT} HTTP/1.1\r\nhost: {HOST}\r\ncontent-length: {60 << 20}\r\n\r\n".encode() + b" " * (7 << 20)
    return {
        "dear grammars": sending(CHAT, ASKED | {"n": 16, "structured_outputs": {"grammar": "\n".join(rules)}}),
        "huge bodies": sending(CHAT, ORDINARY | {"messages": history, "metadata": [[]] * 500_000}),
        "scored choices": sending(COMPLETIONS, scored),
        "stalled uploads": stalling(upload),
        "silent connections": stalling(b""),
        "clients that leave": sending(CHAT, ORDINARY | {"n": 16, "max_tokens": 400, "stream": True}, leaves=True),
    }


@contextmanager
def serving(arguments: list[str]) -> Iterator[tuple[psutil.Popen, int]]:
    command = [sys.executable, "-m", "dflash_trt", "serve", *arguments, "--host", HOST, "--port", "0"]
    with tempfile.NamedTemporaryFile() as file, psutil.Popen(command, stdout=file, stderr=file) as server:
        try:
            while not (found := re.search(r"Serving .*:(\d+)/v1", log := Path(file.name).read_text())):
                if server.poll() is not None:
                    sys.exit(log)
                time.sleep(0.1)
            yield server, int(found[1])
        finally:
            with suppress(psutil.NoSuchProcess):
                server.kill()


def times_of(client: Client, port: int, seconds: float) -> list[float]:
    """Time a client's requests, one after another. One that does not get a 200 counts as endless."""
    times, deadline = list[float](), time.monotonic() + seconds
    while not times or time.monotonic() < deadline:
        started, status = time.perf_counter(), None
        with suppress(*FAILURES):
            status = client(port)
        times.append(time.perf_counter() - started if status == 200 else float("inf"))
        time.sleep(PAUSE_S)
    return times


def observe(server: psutil.Popen, port: int, seconds: float) -> tuple[list[float], list[float], int]:
    """Give the times of ordinary requests, those of /health, and the peak memory of the server and its children."""
    with ThreadPoolExecutor(2) as pool:
        clients, peak = (sending(CHAT, ORDINARY), partial(fetch, path="/health")), 0
        ordinary, health = (pool.submit(times_of, client, port, seconds) for client in clients)
        while not (ordinary.done() and health.done()):
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (server, *server.children(recursive=True))))
            time.sleep(0.05)
    return ordinary.result(), health.result(), peak


def pester(client: Client, port: int, stop: threading.Event, endings: list[object]) -> None:
    while not stop.is_set():
        try:
            endings.append(client(port))
        except FAILURES:
            endings.append("closed")
        stop.wait(PAUSE_S)


def measure(client: Client, arguments: list[str], seconds: float) -> None:
    stop, endings = threading.Event(), list[object]()
    with ThreadPoolExecutor(CLIENTS) as pool, serving(arguments) as (server, port):
        if (status := sending(CHAT, ORDINARY)(port)) != 200:
            sys.exit(f"An ordinary request gets the status {status}. Give a model that can chat, and no key.")
        *alone, memory = observe(server, port, seconds / 2)
        try:
            for _ in range(CLIENTS):
                pool.submit(pester, client, port, stop, endings)
            time.sleep(min(1, seconds))  # for the crowd to arrive
            *crowded, peak = observe(server, port, seconds)
            for name, before, after in zip(("An ordinary request", "/health"), alone, crowded, strict=True):
                print(
                    f"  {name}: {median(before) * 1e3:.1f} ms alone, {median(after) / median(before):.1f}x beside "
                    f"them, and at worst {max(after):.3f} s of {len(after)} tries"
                )
            print(f"  Peak memory: {memory / 1e6:.0f} MB alone, {peak / 1e6:.0f} MB beside them")
            print(f"  Their visits ended so: {dict(Counter(map(str, endings)))}")
            started = time.perf_counter()
            server.terminate()
            status = server.wait(PATIENCE_S)
            print(f"  SIGTERM: status {status} after {time.perf_counter() - started:.1f} s", flush=True)
        finally:
            stop.set()


def main() -> None:
    kinds = crowds()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model", help="a model or a bundle, as `serve` takes it")
    parser.add_argument("--seconds", type=float, default=20, help="how long each crowd is observed")
    parser.add_argument("--crowd", choices=kinds, action="append", help="measure only this kind")
    flags, for_serve = parser.parse_known_args()
    for name in flags.crowd or kinds:
        print(f"Beside {CLIENTS} of a kind: {name}", flush=True)
        measure(kinds[name], [flags.model, *for_serve], flags.seconds)


if __name__ == "__main__":
    main()
