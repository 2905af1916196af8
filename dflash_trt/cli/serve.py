"""`serve`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from dflash_trt.cli import common
from dflash_trt.errors import DFlashError

KEY_VARIABLE = "DFLASH_TRT_API_KEY"


@click.command()
@common.bundle_argument
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--api-key", envvar=KEY_VARIABLE, show_envvar=True, help="Require this bearer token on /v1.")
@click.option(
    "--served-model-name",
    multiple=True,
    help="A name that clients may ask for.  [default: the target's and the bundle's]",
)
@click.option(
    "--max-num-queued-reqs", type=click.IntRange(min=0), default=256, show_default=True, help="More get a 429."
)
@click.option(
    "--shutdown-timeout",
    type=click.IntRange(min=0),
    default=30,
    show_default=True,
    help="Seconds to drain after SIGTERM.",
)
@click.option("--prefix-caching/--no-prefix-caching", default=True, help="Reuse the caches of earlier prompts.")
@click.option(
    "--thinking/--no-thinking", default=None, help="The chat template's thinking mode, unless a request sets it."
)
@common.runtime_options
def serve(bundle: Path, host: str, port: int, api_key: str | None, **flags: Any) -> None:
    """Serve a bundle over the OpenAI API."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise DFlashError('Serving needs the serve extra. In the checkout, run `pip install ".[serve]"`.')
    # Click takes an empty variable for an unset one, which would serve without a key.
    if not (os.environ.get(KEY_VARIABLE, "unset") if api_key is None else api_key).strip():
        raise DFlashError(f"--api-key is empty, or {KEY_VARIABLE} is. Give a key, or leave both out.")

    from dflash_trt.serve.server import bind, run_server
    from dflash_trt.serve.service import Service, default_names

    with bind(host, port, has_key=api_key is not None) as listener:  # a port in use shows before the long load
        models = common.open_models(bundle, flags, default_slots=None)
        queueing = {"prefix_caching": flags["prefix_caching"], "max_queued": flags["max_num_queued_reqs"]}
        with models.start(
            flags["speculation"], flags["verify_rows"], lookup=flags["lookup"], serving=True, **queueing
        ) as engine:
            names = flags["served_model_name"] or default_names(bundle, models.backend.manifest)
            template = {} if flags["thinking"] is None else {"enable_thinking": flags["thinking"]}
            run_server(Service(engine, names, template), listener, api_key, flags["shutdown_timeout"])
