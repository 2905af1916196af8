"""A benchmark's plots."""

from functools import partial
from pathlib import Path
from typing import Any

from dflash_trt.base.progress import visible
from dflash_trt.bench.measure import PLAIN_ARM

Colours = dict[str, str]  # by arm, the same in every plot
_MARKERS = "os^Dv"  # by set


def _speedup(axes: Any, sets: dict[str, Any], colours: Colours) -> None:
    names = list(next(iter(sets.values())))
    width = 0.85 / len(names)
    for number, name in enumerate(names):
        places = [index + (number + 0.5) * width - 0.425 for index in range(len(sets))]
        speedups = [arms[name]["speedup"] or 0 for arms in sets.values()]
        bars = axes.bar(places, speedups, width, label=name, color=colours[name])
        axes.bar_label(bars, fmt="%.1f", fontsize=8, label_type="center")
        spreads = [arms[name]["speedup_p10_p90"] or (0, 0) for arms in sets.values()]
        axes.vlines(places, *zip(*spreads, strict=True), color="black", linewidth=0.8)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(sets)), list(map(visible, sets)))
    axes.set(ylabel=f"speed-up over {names[0]}", title="Decoding speed (lines: 10th to 90th percentile)")


def _acceptance(axes: Any, sets: dict[str, Any], colours: Colours) -> None:
    for number, (title, arms) in enumerate(sets.items()):
        speculating = [name for name in arms if name.startswith("ours") and name != PLAIN_ARM]
        for name in speculating[:2]:
            if shares := arms[name]["acceptance_by_position"]:
                style = {"marker": _MARKERS[number % len(_MARKERS)], "color": colours[name]}
                axes.plot(range(1, len(shares) + 1), shares, label=f"{name}, on {visible(title)}", **style)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="draft position", ylabel="share of rounds that accept it", ylim=(0, 1), title="Acceptance")


def _throughput(axes: Any, loads: dict[str, Any], colours: Colours) -> None:
    for name in next(iter(loads.values())):
        points = [(arms[name]["time_per_token_s"] * 1e3, arms[name]["tokens_per_s"]) for arms in loads.values()]
        axes.plot(*zip(*points, strict=True), marker="o", label=name, color=colours[name])
        for count, point in zip(loads, points, strict=True):
            axes.annotate(count, point, xytext=(5, -9), textcoords="offset points", fontsize=8)
    axes.set(xlabel="ms per token, for each request", ylabel="tokens/s, in all", title="Under load (requests at once)")
    axes.set_ylim(bottom=0)


def _by_context(figure: str, label: str, axes: Any, lengths: dict[str, Any], colours: Colours) -> None:
    for name in next(iter(lengths.values())):
        times = [arms[name][figure] * 1e3 for arms in lengths.values()]
        axes.plot(list(map(int, lengths)), times, marker="o", label=name, color=colours[name])
    axes.set(xlabel="prompt tokens", ylabel=label, title="Long prompts")
    axes.set_ylim(bottom=0)


def _draft_cost(axes: Any, rows: list[dict[str, Any]], colours: Colours) -> None:
    for layers in dict.fromkeys(row["layers"] for row in rows):
        points = [(row["block_size"], row["draft_s"] * 1e3) for row in rows if row["layers"] == layers]
        axes.plot(*zip(*points, strict=True), marker="o", label=f"depth {layers}")
    axes.set_xticks(sorted({row["block_size"] for row in rows}))
    axes.set(xlabel="block size", ylabel="ms per pass", title="Draft cost")
    axes.set_ylim(bottom=0)


PLOTS = {
    "speedup.png": ("sets", _speedup),
    "acceptance.png": ("sets", _acceptance),
    "throughput.png": ("concurrency", _throughput),
    "context.png": ("context", partial(_by_context, "time_per_token_s", "ms per token")),
    "first-token.png": ("context", partial(_by_context, "time_to_first_token_s", "ms to the first token")),
    "draft-cost.png": ("draft_cost", _draft_cost),
}


def draw_all(folder: Path, results: dict[str, Any]) -> list[str]:
    """Draw every plot that the results have data for, and give their file names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    drawn, facts = [], results["conditions"]
    arms = (arm for key in ("sets", "concurrency", "context") for rows in results.get(key, {}).values() for arm in rows)
    colours = {name: f"C{number}" for number, name in enumerate(dict.fromkeys(arms))}
    caption = f"{facts['model']}, {facts['quantization'] or facts['dtype']}; {facts['backend']}; {facts['date']}"
    with rc_context({"text.parse_math": False}):  # a set's name is text, dollar signs too
        for name, (key, draw) in PLOTS.items():
            if key in results:
                figure = Figure(figsize=(9, 3.8), layout="constrained")
                axes = figure.subplots()
                figure.supxlabel(visible(caption), fontsize=8)
                draw(axes, results[key], colours)  # type: ignore[operator]
                if axes.get_legend_handles_labels()[0]:
                    figure.legend(loc="outside right upper", frameon=False)
                    figure.savefig(folder / name, dpi=100)
                    drawn.append(name)
    return drawn
