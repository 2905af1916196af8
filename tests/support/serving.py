"""A real server process for tests, on a free port of 127.0.0.1."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from tests.support.pairs import ROOT


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, port, log, key="none"):
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}/v1"
        self._key = key

    @cached_property
    def client(self):
        import openai

        return openai.OpenAI(base_url=self.url, api_key=self._key, max_retries=0, timeout=90)

    def send(self, path, body=None, headers=None, method=None):
        """Gives the connection, with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=90)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            method or ("GET" if body is None else "POST"),
            path,
            data,
            {"content-type": "application/json"} | (headers or {}),
        )
        return connection

    def fetch(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.fetch("/metrics")[1], re.M)))

    def wait_for_load(self, running, waiting=0):
        wait_until(
            lambda: (self.metric("num_requests_running"), self.metric("num_requests_waiting")) == (running, waiting)
        )


@contextmanager
def serving(bundle, *flags, module="dflash_trt", key="none", patience=90, while_starting=lambda log: None):
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", module, "serve", bundle, "--port", 0, "--served-model-name", "tiny", *flags]
        process, log = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, cwd=ROOT), Path(file.name)
        try:
            while_starting(log)
            started = wait_until(
                lambda: re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text()) or process.poll(), patience
            )
            assert process.poll() is None, log.read_text()
            yield Server(process, int(started[1]), log, key)
        finally:
            process.kill()
            process.wait()
