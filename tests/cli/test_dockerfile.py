"""What reading the Dockerfile can show. No test builds it."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dflash_trt.cli.serve import serve
from tests.support.pairs import ROOT

TEXT = (ROOT / "runtime/Dockerfile").read_text().replace("\\\n", "")


def given(instruction):
    return re.findall(rf"^{instruction} (.*)", TEXT, re.M)


def test_all_that_is_kept_lies_in_the_volume_of_a_user_who_is_not_root():
    variables = dict(pair.split("=") for line in given("ENV") for pair in line.split())
    assert given("VOLUME") == [variables["HOME"]] and variables["HF_HOME"].startswith(variables["HOME"])
    assert given("USER") == ["${USER_ID}"] and "USER_ID=1000" in given("ARG")
    assert TEXT.index("install -d") < TEXT.index("\nVOLUME")  # later changes to a volume may be discarded


def test_every_requirement_is_locked_to_a_version_that_it_allows():
    (install,) = (line for line in given("RUN") if "pip install" in line)
    copied = {f"/src/{name.split('/')[-1]}": ROOT / name for line in given("COPY") for name in line.split()[:-1]}
    assert all(path.exists() for path in copied.values())
    lines = [
        line for name in re.findall(r"--constraint (\S+)", install) for line in copied[name].read_text().split("\n")
    ]
    pins = [line.split("==") for line in lines if line and not line.startswith("#")]
    locked = {canonicalize_name(name): version for name, version in pins}
    extras = re.search(r"/src\[(.*?)\]", install)[1].split(",")
    assert len(locked) == len(pins) and {"serve", "kernels"} <= set(extras)
    for needed in map(Requirement, [*requires("dflash-trt"), "polygraphy"]):
        if not needed.marker or any(needed.marker.evaluate({"extra": e, "python_version": "3.12"}) for e in extras):
            assert locked[canonicalize_name(needed.name)] in needed.specifier
    assert f"torch {locked['torch']} " in copied["/src/constraints-gpu.txt"].read_text(), "resolve that file again"


def test_the_default_command_does_not_waive_the_key():
    command, *arguments = json.loads(given("CMD")[0])
    flags = serve.make_context(command, arguments).params
    assert (flags["host"], [str(flags["port"])]) == ("0.0.0.0", given("EXPOSE")) and "api-key" not in given("CMD")[0]


@pytest.mark.parametrize(("status", "verdict"), [(200, 0), (503, 1)])
def test_the_health_check(status, verdict):
    class Health(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/health" else 404)
            self.end_headers()

    options, command = given("HEALTHCHECK")[0].split("CMD")
    with HTTPServer(("127.0.0.1", 0), Health) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        arguments = json.loads(command.replace(given("EXPOSE")[0], str(server.server_port)))[1:]
        assert subprocess.run([sys.executable, *arguments], timeout=30).returncode == verdict
    assert re.search(r"--start-period=\d+h", options)
