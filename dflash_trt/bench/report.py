"""A benchmark's results as tables, Markdown and files. Every cell is printed, the losing ones too."""

import re
from pathlib import Path
from typing import Any

from dflash_trt.base.files import write_json
from dflash_trt.base.progress import visible
from dflash_trt.base.staging import carry_over, staged_folder
from dflash_trt.bench import plots
from dflash_trt.bench.measure import PLAIN_ARM

RESULTS, PAGE = "bench.json", "bench.md"
Table = tuple[str, list[str], list[list[str]]]
HOW_TO_READ = """\
An arm is one way of generating. Every arm answered each prompt in turn, so all met the same load on the machine.
"Ours, no drafter" is dflash-trt's plain decoding. Each figure is a mean, with its 10th to 90th percentile over the
prompts in brackets. Under load, the brackets of a throughput hold the lower and the higher of two passes.

| Column | Meaning |
| --- | --- |
| ms/token | The time from the first token to the last, over the number of tokens |
| Speed-up, Over plain | The speed against the table's first arm, and against plain decoding |
| Acceptance | The tokens that one pass of the model gave, its own included |
| Drafts from lookup | The share of accepted drafts that came from the request's text, not from the drafter |
| Same output | How many answers were the same as with plain decoding |
| Cache hits | The share of prompt tokens that a server had cached, if it says. The other arms cache nothing |"""


def conditions(results: dict[str, Any]) -> Table:
    facts, options = results["conditions"], results["conditions"]["options"]
    sampling = ", ".join(f"{name} {options[name]:g}" for name in ("temperature", "top_p", "top_k", "min_p"))
    template = [f"{name} {value}" for name, value in (options["chat_template_kwargs"] or {}).items()]
    counts = (f"{name} ({next(iter(arms.values()))['answers']})" for name, arms in results["sets"].items())
    rows = {
        "Date": facts["date"],
        "Model": facts["model"],
        "Drafter": f"{facts['drafter']}, with blocks of {facts['block_size']}" if facts["drafter"] else "none",
        "Weights": facts["dtype"] + (f", quantised to {facts['quantization']}" if facts["quantization"] else ""),
        "Device": f"{facts['backend']} ({facts['cpu']})",
        "Prompts": ", ".join([*counts, "raw" if options["raw"] else "through the chat template", *template]),
        "Decoding": f"{sampling if options['temperature'] else 'greedy'}, up to {options['max_new_tokens']} new tokens",
        "Limits": "{max_model_len} tokens a request, {max_num_seqs} at once".format(**facts["limits"]),
        "Versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        **{name.capitalize(): description for name, description in facts["servers"].items()},
    }
    return "Conditions", ["What", "Value"], [list(row) for row in rows.items()]


def tables(results: dict[str, Any]) -> list[Table]:
    found = [_latency(name, arms) for name, arms in results["sets"].items()]
    found += [_latency(f"Prompts of {length} tokens", arms) for length, arms in results.get("context", {}).items()]
    if others := results.get("other_drafters"):
        found.append(_drafters([results, *others]))
    if loads := results.get("concurrency"):
        rows = [[count, name, *_under_load(row)] for count, arms in loads.items() for name, row in arms.items()]
        header = ["At once", "Arm", "Tokens/s", "Over plain", "First token ms", "ms/token", "Cache hits"]
        found.append(("Under load", header, rows))
    if (phases := results.get("phases")) and phases["shares"]:
        outside = f"{phases['outside_graphs']:.1%} outside the graphs"
        title = f"A round of {phases['arm']}: {phases['round_s'] * 1e3:.2f} ms, {outside}"
        found.append((title, ["Phase", "Share"], [[name, f"{share:.1%}"] for name, share in phases["shares"].items()]))
    if costs := results.get("draft_cost"):
        rows = [[str(row["layers"]), str(row["block_size"]), f"{row['draft_s'] * 1e3:.2f}"] for row in costs]
        found.append(("A drafter pass with random weights, on torch", ["Layers", "Block size", "ms"], rows))
    if cost := results.get("quantisation"):
        lengths = f"{cost['reference_acceptance_length']:.2f} to {cost['acceptance_length']:.2f}"
        row = [f"{cost['kl_divergence']:.4f}", f"{cost['top1_agreement']:.1%}", lengths]
        header = ["KL divergence", "Top-1 agreement", "Chain acceptance length"]
        found.append((f"Against the float32 bundle, over {cost['positions']} positions", header, [row]))
    return found


def _latency(title: str, arms: dict[str, Any]) -> Table:
    header = ["Arm", "First token ms", "ms/token", "Speed-up", "Over plain", "Acceptance"]
    header += ["Drafts from lookup", "Same output", "Cache hits"]
    rows = []
    for name, row in arms.items():
        same = "-" if row["same_output"] is None else f"{row['same_output']}/{row['answers']}"
        drafts = row["accepted_drafts"] or {}
        looked_up = f"{drafts['lookup'] / sum(drafts.values()):.0%}" if any(drafts.values()) else "-"
        speedups = [_figure(row, key, 2, "x") for key in ("speedup", "speedup_over_plain")]
        rows.append([name, *_times(row), *speedups, _figure(row, "acceptance_length", 2), looked_up, same, _hits(row)])
    shown = len(header) - (not any(name.startswith("server") for name in arms))
    return title, header[:shown], [row[:shown] for row in rows]


def _drafters(runs: list[dict[str, Any]]) -> Table:
    rows = []
    for run in runs:
        drafter = run["conditions"]["drafter"] or "none"
        sets = run["sets"] | {f"{length} tokens": arms for length, arms in run.get("context", {}).items()}
        for name, arms in sets.items():
            for arm, row in arms.items():
                if arm.startswith("ours") and arm != PLAIN_ARM:
                    figures = _figure(row, "speedup_over_plain", 2, "x"), _figure(row, "acceptance_length", 2)
                    rows.append([name, drafter, arm, *_times(row), *figures])
    header = ["Prompts", "Drafter", "Arm", "First token ms", "ms/token", "Over plain", "Acceptance"]
    return "Drafters, each interleaved with its own plain decoding", header, sorted(rows, key=lambda row: row[0])


def _under_load(row: dict[str, Any]) -> list[str]:
    return [_figure(row, "tokens_per_s", 1), _figure(row, "speedup_over_plain", 2, "x"), *_times(row), _hits(row)]


def _figure(row: dict[str, Any], key: str, digits: int, unit: str = "", scale: float = 1) -> str:
    """Format a row's figure with its spread."""
    if row[key] is None:
        return "-"
    ends = row.get(f"{key}_p10_p90") or row.get(f"{key}_range", ())
    spread = " to ".join(f"{end * scale:.{digits}f}" for end in ends)
    return f"{row[key] * scale:.{digits}f}{unit}" + (f" ({spread})" if spread else "")


def _times(row: dict[str, Any]) -> list[str]:
    return [_figure(row, "time_to_first_token_s", 0, scale=1e3), _figure(row, "time_per_token_s", 1, scale=1e3)]


def _hits(row: dict[str, Any]) -> str:
    return "-" if row["cached_prompt_share"] is None else f"{row['cached_prompt_share']:.0%}"


def is_report(folder: Path) -> bool:
    return (folder / RESULTS).is_file() and (folder / PAGE).is_file()


def write_report(output: Path, results: dict[str, Any]) -> None:
    with staged_folder(output) as folder:
        write_json(folder / RESULTS, results)
        lines = ["# Benchmark", "", HOW_TO_READ]
        for title, header, rows in [conditions(results), *tables(results)]:
            cells = [header, ["---"] * len(header), *([_escaped(cell) for cell in row] for row in rows)]
            lines += ["", f"## {_escaped(title)}", "", *(f"| {' | '.join(row)} |" for row in cells)]
        for name in plots.draw_all(folder, results):
            lines += ["", f"![{name.removesuffix('.png')}]({name})"]
        (folder / PAGE).write_text("\n".join(lines) + "\n", encoding="utf-8")
        carry_over(output, folder, ours=plots.PLOTS)


def _escaped(text: str) -> str:
    """Escape text for Markdown. A set is named after the user's file, and must stay text whatever its name holds."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", visible(" ".join(text.split())))
