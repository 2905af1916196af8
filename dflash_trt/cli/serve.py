"""`serve`."""

import os
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import click

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.cli import common

KEY_VARIABLE = "DFLASH_TRT_API_KEY"


class _Key(click.types.StringParamType):
    envvar_list_splitter = "\n"  # a key may hold spaces


@click.command()
@common.model_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port.")
@click.option(
    "--api-key",
    type=_Key(),
    multiple=True,
    envvar=KEY_VARIABLE,
    show_envvar=True,
    help="Require this key. Repeat it to give each client its own, whose prefixes no other can reuse.",
)
@click.option("--no-api-key", is_flag=True, help="Serve without a key beyond loopback, where anyone could use it.")
@click.option(
    "--served-model-name",
    multiple=True,
    help="A name that clients may ask for.  [default: the target's and the bundle's]",
)
@click.option(
    "--max-num-queued-reqs",
    type=click.IntRange(min=0),
    default=256,
    show_default=True,
    help="How many requests may wait. More get a 429.",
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
    "--cache-ram",
    type=click.FloatRange(min=0),
    metavar="GB",
    help="Host memory for conversations that have left the device; 0 is none.  [default: a quarter of it, up to 32]",
)
@click.option("--allowed-origins", multiple=True, metavar="ORIGIN", help="Let pages from there call the server (CORS).")
@click.option(
    "--allowed-hosts", multiple=True, metavar="NAME", help="Let clients without a key call the server by that name."
)
@click.option("--allow-special-tokens", is_flag=True, help="Let messages spell out control tokens, such as <|im_end|>.")
@common.choice_option("--log-format", ["text", "json"], "json writes each line of the log as an object.")
@common.generation_config_option
@common.thinking_option
@common.runtime_options
def serve(bundle: str, host: str, port: int, api_key: tuple[str, ...], **flags: Any) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs.

    MODEL is a Hugging Face id or a checkpoint's folder. BUNDLE is a folder that `export` wrote.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise DFlashError('Serving needs the serve extra. In the checkout, run `pip install ".[serve]"`.')
    # Click takes an empty variable for an unset one, which would serve without a key.
    if not all(key.strip() for key in api_key or [os.environ.get(KEY_VARIABLE, "unset")]):
        raise DFlashError(f"--api-key is empty, or {KEY_VARIABLE} is. Give a key, or leave both out.")
    if api_key and flags["no_api_key"]:
        raise DFlashError(f"--no-api-key cannot go with --api-key or {KEY_VARIABLE}. Leave one out.")

    from dflash_trt.serve.logs import service_log

    as_json = flags["log_format"] == "json"
    with service_log(as_json):
        try:
            _serve(bundle, host, port, api_key, flags)
        except DFlashError as error:
            if not as_json:
                raise
            log.error("%s", error)
            sys.exit(1)


def _serve(bundle: str, host: str, port: int, keys: tuple[str, ...], flags: dict[str, Any]) -> None:
    from dflash_trt.serve.access import Access
    from dflash_trt.serve.app import create_app
    from dflash_trt.serve.server import answering_probes, is_on_loopback, listen, run_server
    from dflash_trt.serve.service import Defaults, Service, default_names

    with ExitStack() as until_the_end:
        listener = until_the_end.enter_context(listen(host, port, may_be_public=bool(keys or flags["no_api_key"])))
        with answering_probes(listener):
            opened, engine = common.start(bundle, flags, default_num_seqs=None, max_queued=flags["max_num_queued_reqs"])
            until_the_end.enter_context(engine)
            sampling = common.sampling_defaults(opened, flags["generation_config"])
            defaults = Defaults(sampling, common.template_options(flags), keep_text=not flags["allow_special_tokens"])
            service = Service(engine, flags["served_model_name"] or default_names(bundle, opened.manifest), defaults)
            service.warm_up()
        access = Access(keys, flags["allowed_origins"], (host, *flags["allowed_hosts"]), is_on_loopback(listener))
        run_server(service, create_app(service, access), listener, flags["shutdown_timeout"])
