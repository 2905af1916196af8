"""What a program can rely on, as plain data: commands, flags, JSON keys, routes, metrics and the Python API.

`python -m tests.support.interface BUNDLE` prints the part that the manual shows. The last release's output is kept in
tests/data/releases.
"""

import ast
import dataclasses
import inspect
import json
import re
import sys
from pathlib import Path

from click.testing import CliRunner

import dflash_trt
from dflash_trt.cli.main import cli
from tests.support.pairs import REFERENCE, ROOT
from tests.support.serving import serving

PAIR = REFERENCE / "qwen3"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "logprobs": True, "top_logprobs": 1}
COMPLETION = {"prompt": "Hi", "max_tokens": 8, "logprobs": 1}
TOOL = {"name": "look", "parameters": {"type": "object", "properties": {}}}
FORCED = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required", "max_tokens": 99}
RESPONSE = {"input": "Hi", "max_output_tokens": 16}
MESSAGES = {"messages": CHAT["messages"], "max_tokens": 8}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def keys(value, path=""):
    """Every path of keys in a JSON value. The items of a list share one path."""
    if isinstance(value, list):
        return sorted({key for item in value for key in keys(item, f"{path}[]")})
    if not isinstance(value, dict) or path.endswith("top_logprobs[]"):  # whose keys may be tokens
        return [path]
    return sorted(key for name, item in value.items() for key in keys(item, f"{path}.{name}"))


def commands():
    def describe(parameter):
        facts = parameter.to_info_dict()
        kept = {name: facts.get(name) for name in ("required", "multiple", "nargs", "is_flag", "envvar")}
        bounds = {name: facts["type"].get(name) for name in ("min", "max")}
        spellings = sorted(facts["opts"] + facts["secondary_opts"])
        choices = list(facts["type"].get("choices", ()))
        return kept | bounds | {"default": repr(facts["default"]), "spellings": spellings, "choices": choices}

    groups = {"": cli, **cli.commands}
    groups |= {f"cache {name}": command for name, command in cli.commands["cache"].commands.items()}
    return {name: {p.opts[0]: describe(p) for p in command.params} for name, command in groups.items()}


def dynamo_flags():
    """Read from the source, since the worker cannot be imported without Dynamo."""
    tree = ast.parse((Path(dflash_trt.__file__).parent / "serve" / "dynamo_worker.py").read_text())
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return sorted(text for text in texts if isinstance(text, str) and re.fullmatch("--[a-z-]+", text))


def python_api():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        return {
            parameter.name: {
                "position": None if parameter.kind is parameter.KEYWORD_ONLY else position,
                "default": "required" if parameter.default is parameter.empty else repr(parameter.default),
            }
            for position, parameter in enumerate(parameters)
        }

    def describe(thing):
        if inspect.isfunction(thing):
            return signature(thing)
        members = {name: member for name, member in inspect.getmembers(thing) if not name.startswith("_")}
        return {
            "bases": [base.__name__ for base in thing.__mro__],
            "methods": {name: signature(member) for name, member in members.items() if inspect.isfunction(member)},
            "properties": [name for name, member in members.items() if isinstance(member, property)],
            "fields": signature(thing) if dataclasses.is_dataclass(thing) else {},
        }

    return {name: describe(getattr(dflash_trt, name)) for name in dflash_trt.__all__}


def python_results(bundle):
    with dflash_trt.load(bundle, speculation="chain") as engine:
        result = engine.generate("Hi", dflash_trt.Options(max_new_tokens=4, logprobs=1))
        return {
            "engine": [name for name in ("backend", "max_model_len", "max_num_seqs") if hasattr(engine, name)],
            "result": keys(json.loads(json.dumps(dataclasses.asdict(result)))),
        }


def printed_json(bundle):
    def printed(*arguments):
        output = CliRunner().invoke(cli, ["-q", *map(str, arguments), "--json"], catch_exceptions=False).stdout
        return keys(json.loads(output))

    short = ("--max-new-tokens", 8, "--speculation", "chain")
    sweeps = ("--concurrency", 1, "--context", 32, "--draft-cost", "--against", bundle, "--baselines", "transformers")
    return {
        "generate": printed("generate", bundle, "Hi", *short),
        "bench": printed("bench", bundle, "--prompts", PAIR / "expected.jsonl", "--max-samples", 1, *short, *sweeps),
        "inspect bundle": printed("inspect", bundle),
        "inspect target": printed("inspect", PAIR / "target"),
        "inspect fit": printed("inspect", PAIR / "target", "--draft", PAIR / "drafter", "--gpu-memory", 24),
        "inspect hybrid": printed("inspect", REFERENCE / "qwen3_5_moe" / "target"),
        "inspect drafter": printed("inspect", REFERENCE / "window" / "drafter"),
        "inspect dflash2": printed("inspect", REFERENCE / "dflash2" / "drafter"),
    }


def server(bundle):
    calls = {
        "health": ("/health", None),
        "models": ("/v1/models", None),
        "model": ("/v1/models/tiny", None),
        "chat": ("/v1/chat/completions", CHAT),
        "streamed chat": ("/v1/chat/completions", CHAT | STREAMED),
        "completion": ("/v1/completions", COMPLETION),
        "streamed completion": ("/v1/completions", COMPLETION | STREAMED),
        "tool call": ("/v1/chat/completions", MESSAGES | FORCED),
        "scored prompt": ("/v1/completions", COMPLETION | {"echo": True}),
        "response": ("/v1/responses", RESPONSE),
        "streamed response": ("/v1/responses", RESPONSE | {"stream": True}),
        "message": ("/v1/messages", MESSAGES),
        "streamed message": ("/v1/messages", MESSAGES | {"stream": True}),
        "bad message": ("/v1/messages", MESSAGES | {"top_p": 7}),
        "count tokens": ("/v1/messages/count_tokens", MESSAGES),
        "tokenize": ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
        "detokenize": ("/detokenize", {"tokens": [72]}),
        "tokenizer info": ("/tokenizer_info", None),
        "bad request": ("/v1/completions", COMPLETION | {"top_p": 7}),
        "unknown model": ("/v1/completions", COMPLETION | {"model": "other"}),
    }
    with serving(bundle, "--speculation", "chain", "--max-num-seqs", 1) as running:
        routes = {}
        for name, (path, body) in calls.items():
            status, text = running.fetch(path, body)
            documents = [json.loads(found) for found in re.findall(r"^(?:data: )?(\{.*)$", text, re.M)]
            routes[name] = {"status": status, "keys": keys(documents), "done": text.endswith("data: [DONE]\n\n")}
        samples = re.findall(r"^(vllm:\w+)\{(.*)\}", running.fetch("/metrics")[1], re.M)
    metrics = {name: re.findall(r"(\w+)=", labels) for name, labels in samples}
    return {"routes": routes, "metrics": metrics}


def whole_interface(bundle):
    """`bundle` is a float32 export of the `qwen3` pair."""
    return {
        "commands": commands(),
        "dynamo flags": dynamo_flags(),
        "python": python_api(),
        "python results": python_results(bundle),
        "json": printed_json(bundle),
        **server(bundle),
    }


def documented(interface):
    """Without the Python members and JSON keys that the manual does not name, which may change freely."""
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    about_classes = (ROOT / "docs" / "python.md").read_text().partition("## Engine")[2]
    in_python = set(re.findall(r"`(\w+)[`(]", about_classes))
    in_json = set(re.findall(r"`(\w+)`", manual)) | {"total_bytes", "fits", "kl_divergence"}

    def shown_keys(paths, names):
        return [path for path in paths if path.removesuffix("[]").rpartition(".")[2] in names]

    for name, members in interface["python"].items():
        if "methods" in members:
            members["methods"] = {key: value for key, value in members["methods"].items() if key in in_python}
            members["properties"] = [key for key in members["properties"] if key in in_python]
            # Programs make only `Options` themselves. Of the others they read the fields.
            fields = {key: value for key, value in members["fields"].items() if key in in_python}
            members["fields"] = fields if name == "Options" else {key: {} for key in fields}
    results = interface["python results"]
    return interface | {
        "python results": results | {"result": shown_keys(results["result"], in_python)},
        "json": {name: shown_keys(paths, in_json) for name, paths in interface["json"].items()},
    }


if __name__ == "__main__":
    print(json.dumps(documented(whole_interface(sys.argv[1])), indent=1))
