"""Two workers behind Dynamo's real frontend, in a network namespace that has only loopback.

`make test-dynamo` installs Dynamo in a venv of its own and names its Python in DYNAMO_PYTHON.
"""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count

import psutil
import pytest

from tests.support.namespace import UNSHARE, bring_up_loopback
from tests.support.pairs import ROOT, recorded
from tests.support.serving import Server, serving, wait_until

PORT = 8000
SEEDS = count()


@pytest.mark.skipif("DYNAMO_PYTHON" not in os.environ, reason="run `make test-dynamo`")
def test_two_workers_behind_the_frontend(exported):
    command = [*UNSHARE, sys.executable, "-m", "tests.serve.test_dynamo", exported()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and done.stdout.endswith("scenario passed\n"), done.stdout[-3000:] + done.stderr[-6000:]
    assert "private(" not in done.stderr


def answers(server):
    prompts = [row["prompt"] for row in recorded("qwen3")]
    settings = [{"temperature": 0}, {"temperature": 0.8, "seed": 3}, {"temperature": 0, "stop": ["0"]}]
    calls = [{"messages": [{"role": "user", "content": prompt}], **extra} for prompt in prompts for extra in settings]
    replies = [server.client.chat.completions.create(model="tiny", max_tokens=24, **call) for call in calls]
    # The random target writes broken UTF-8, which the frontend's detokeniser holds back at the end.
    return [reply.choices[0].message.content.rstrip("\ufffd") for reply in replies]


def share_of_later_turns_that_come_back(front):
    """In an order that neither taking turns nor chance would follow."""
    rng = random.Random(next(SEEDS))
    conversations, found = [[] for _ in range(5)], []
    for number in [*range(5), *rng.sample([*range(5)] * 4, 20)]:
        earlier = len(prompt := conversations[number])
        prompt += rng.choices(range(256), k=20 if earlier else 200)
        usage = front.client.completions.create(model="tiny", prompt=prompt, max_tokens=2, temperature=0).usage
        found += [usage.prompt_tokens_details.cached_tokens >= earlier // 32 * 32] * bool(earlier)
        time.sleep(0.1)  # for the events to reach the router
    return sum(found) / len(found)


def has_served(worker):
    return worker.metric("generation_tokens_total") > 0


def scenario(bundle, launcher):
    front, workers = Server(None, PORT, None), [Server(None, PORT + offset, None) for offset in (3, 4)]

    def ready():
        assert launcher.poll() is None
        with suppress(OSError):
            return (
                all(w.fetch("/health")[0] == 200 for w in workers) and json.loads(front.fetch("/v1/models")[1])["data"]
            )

    with serving(bundle, "--speculation", "off") as single:
        expected = answers(single)
    wait_until(ready, 200)
    assert answers(front) == expected
    wait_until(lambda: share_of_later_turns_that_come_back(front) and all(map(has_served, workers)))

    assert share_of_later_turns_that_come_back(front) >= 0.9
    addresses, worker_processes = set(), []
    for process in psutil.Process(launcher.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # the script's `sleep` comes and goes
            addresses |= {end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end}
            if "dflash_trt.serve.dynamo_worker" in process.cmdline():
                worker_processes.append(process)
    assert addresses == {"127.0.0.1"}

    finished = sum(worker.metric("request_success_total") for worker in workers)
    endless = {"model": "tiny", "prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "temperature": 2, "stream": True}
    connection = front.send("/v1/completions", endless)
    response = connection.getresponse()
    assert response.readline().startswith(b"data:")
    response.close()
    connection.close()
    for worker in workers:
        worker.wait_for_load(0)
    assert sum(worker.metric("request_success_total") for worker in workers) == finished
    assert front.fetch("/v1/completions", endless | {"stream": False, "n": 2})[0] == 400

    chat, asked = (
        front.client.chat.completions.create,
        {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]},
    )
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    typed = chat(**asked, response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}})
    tool = {"type": "function", "function": {"name": "count", "parameters": schema}}
    (call,) = chat(**asked, tools=[tool], tool_choice=tool).choices[0].message.tool_calls
    assert json.loads(typed.choices[0].message.content) == json.loads(call.function.arguments) == {"a": 1}

    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    shown, answered = {"role": "user", "content": [picture]}, {"role": "assistant", "content": "So?"}
    for fields, words in (({"messages": [shown]}, "A picture"), ({"allowed_token_ids": [1]}, "`allowed_token_ids`")):
        status, text = front.fetch("/v1/chat/completions", asked | fields)
        assert status == 400 and words in text
    chat(model="tiny", messages=[shown, answered, *asked["messages"]], max_tokens=1)
    status, text = front.fetch("/v1/chat/completions", asked | {"guided_regex": "private("})
    assert status == 400 and "cannot be enforced" in text and "private" not in text

    stopped, last = worker_processes
    stopped.terminate()
    wait_until(lambda: not stopped.is_running() or stopped.status() == psutil.STATUS_ZOMBIE)
    assert answers(front) == expected
    last.kill()
    assert launcher.wait(60) == 1


def main(bundle):
    bring_up_loopback()
    command = [ROOT / "runtime" / "dynamo.sh", bundle, "2", "--served-model-name", "tiny", "--speculation", "chain"]
    command += ["--tool-call-parser", "hermes", "--no-thinking"]
    launcher = subprocess.Popen(
        command, env=os.environ | {"PYTHON": os.environ["DYNAMO_PYTHON"], "PORT": str(PORT)}, stdout=sys.stderr
    )
    try:
        scenario(bundle, launcher)
    finally:
        launcher.terminate()
        launcher.wait()
    print("scenario passed")


if __name__ == "__main__":
    main(sys.argv[1])
