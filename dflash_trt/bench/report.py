"""A benchmark's results as tables, Markdown and files. Every cell is printed, the losing ones too."""

import re
from pathlib import Path
from typing import Any

from dflash_trt.bench import plots
from dflash_trt.files import write_json
from dflash_trt.staging import carry_over, staged_folder

RESULTS, PAGE = "bench.json", "bench.md"
Table = tuple[str, list[str], list[list[str]]]


def conditions(results: dict[str, Any]) -> str:
    facts, options = results["conditions"], results["conditions"]["options"]
    weights = facts["dtype"] + (f" with {facts['quantization']} weights" if facts["quantization"] else "")
    decoding = f"temperature {options['temperature']:g}" if options["temperature"] else "greedy"
    drafter = f"block size {facts['block_size']}" if facts["block_size"] else "no drafter"
    return (
        f"{facts['backend']} ({facts['cpu']}); {weights}; {drafter}; {decoding}; up to "
        f"{options['max_new_tokens']} new tokens. Acceptance length includes the target's own token."
    )


def tables(results: dict[str, Any]) -> list[Table]:
    found = [_latency(name, arms) for name, arms in results["sets"].items()]
    found += [_latency(f"Prompts of {length} tokens", arms) for length, arms in results.get("context", {}).items()]
    if loads := results.get("concurrency"):
        rows = [
            [count, name, f"{row['tokens_per_s']:.1f}", _times(row["speedup_over_plain"]), *_milliseconds(row)]
            for count, arms in loads.items()
            for name, row in arms.items()
        ]
        found.append(("Under load", ["At once", "Arm", "Tokens/s", "Over plain", "First token ms", "ms/token"], rows))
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
    header = ["Arm", "First token ms", "ms/token", "Speed-up (p10 to p90)", "Over plain", "Acceptance"]
    header += ["Drafts from lookup", "Same output"]
    rows = []
    for name, row in arms.items():
        spread = " ({:.2f} to {:.2f})".format(*row["speedup_p10_p90"]) if row["speedup_p10_p90"] else ""
        accepted = f"{row['acceptance_length']:.2f}" if row["acceptance_length"] else "-"
        same = "-" if row["same_output"] is None else f"{row['same_output']}/{row['answers']}"
        drafts = row["accepted_drafts"] or {}
        looked_up = f"{drafts['lookup'] / sum(drafts.values()):.0%}" if any(drafts.values()) else "-"
        speedups = [_times(row["speedup"]) + spread, _times(row["speedup_over_plain"])]
        rows.append([name, *_milliseconds(row), *speedups, accepted, looked_up, same])
    return title, header, rows


def _milliseconds(row: dict[str, Any]) -> list[str]:
    return [f"{row['time_to_first_token_s'] * 1e3:.0f}", f"{row['time_per_token_s'] * 1e3:.2f}"]


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def is_report(folder: Path) -> bool:
    return (folder / RESULTS).is_file() and (folder / PAGE).is_file()


def write_report(output: Path, results: dict[str, Any]) -> None:
    with staged_folder(output) as folder:
        write_json(folder / RESULTS, results)
        lines = ["# Benchmark", "", _escaped(conditions(results))]
        for title, header, rows in tables(results):
            cells = [header, ["---"] * len(header), *([_escaped(cell) for cell in row] for row in rows)]
            lines += ["", f"## {_escaped(title)}", "", *(f"| {' | '.join(row)} |" for row in cells)]
        for name in plots.draw_all(folder, results):
            lines += ["", f"![{name.removesuffix('.png')}]({name})"]
        (folder / PAGE).write_text("\n".join(lines) + "\n", encoding="utf-8")
        carry_over(output, folder, ours=plots.PLOTS)


def _escaped(text: str) -> str:
    """A set is named after the user's file, and stays text whatever it holds."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(text.split()))
