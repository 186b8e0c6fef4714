"""The results as a chart of rates: whole models, prefill, decode and Q5_K."""

from pathlib import Path
from typing import Any

from vkattn.bench import suite
from vkattn.bench.report import digits
from vkattn.bench.results import Measurement, Results
from vkattn.errors import UnsupportedError

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {suite.VKATTN: "#D55E00", suite.FLASH: "#0072B2", suite.CUDNN: "#56B4E9", suite.GGML: "#009E73"}
_LABELS = {suite.FLASH: "FlashAttention-2 (CUDA)", suite.CUDNN: "cuDNN (CUDA)", suite.GGML: "ggml, llama.cpp (Vulkan)"}
# The title of each panel, and the group and the unit of its bars.
_PANELS = {
    "Prefill, fp16": ("prefill", "TFLOP/s"),
    "Decode, fp16: batch × keys": ("decode", "GB/s"),
    "Q5_K, few tokens": ("q5_k", "GB/s"),
    "Q5_K, many tokens": ("q5_k", "TFLOP/s"),
    "Whole models": ("models", "tokens/s"),
}

# Rates by category, and then by subject.
Bars = dict[str, dict[str, float]]


def _bars(results: Results, group: str, unit: str) -> Bars:
    """ggml is shown on its fastest path."""
    bars: Bars = {}
    for work, label in results.labels.get(group, {}).items():
        for each in results.measurements.values():
            subject = suite.GGML if each.subject in (*suite.GGML_PATHS, suite.LLAMA_CPP) else each.subject
            if (each.work, each.unit, each.failure) == (work, unit, None) and subject in _COLOURS:
                rates = bars.setdefault(label, {})
                rates[subject] = max(rates.get(subject, 0.0), each.rate or 0.0)
    return bars


def _limit(results: Results, unit: str) -> Measurement | None:
    limits = (each for each in results.measurements.values() if each.subject == suite.LIMIT and each.failure is None)
    return next((limit for limit in limits if limit.unit == unit), None)


def _draw_panel(axes: Any, title: str, unit: str, bars: Bars, limit: Measurement | None) -> None:
    subjects = [subject for subject in _COLOURS if any(subject in rates for rates in bars.values())]
    width = 0.84 / len(subjects)
    for place, subject in enumerate(subjects):
        shift = (place - (len(subjects) - 1) / 2) * width
        points = {index + shift: rates[subject] for index, rates in enumerate(bars.values()) if subject in rates}
        drawn = axes.bar(
            [*points], [*points.values()], width, color=_COLOURS[subject], label=_LABELS.get(subject, subject)
        )
        axes.bar_label(drawn, [digits(rate) for rate in points.values()], fontsize=7, padding=1)
    if limit is not None:
        axes.axhline(limit.rate, color="0.4", linestyle="--", linewidth=0.8, zorder=0)
        title += f"\n(dashed: {limit.work}, {digits(limit.rate or 0)})"
    axes.set_xticks(range(len(bars)), [label.replace(", ", "\n") for label in bars], fontsize=8)
    axes.set_title(title, fontsize=10, loc="left")
    axes.set_ylabel(unit)
    axes.set_yscale("log" if unit == "tokens/s" else "linear")
    axes.margins(x=0.02, y=0.08)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results, path: Path) -> bool:
    """False if no result belongs in the chart."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UnsupportedError("the chart needs matplotlib: pip install matplotlib") from None
    panels = {title: bars for title, (group, unit) in _PANELS.items() if (bars := _bars(results, group, unit))}
    wide = [title for group in ("models", "prefill") for title in panels if _PANELS[title][0] == group]
    rows = [row for row in (*([title] for title in wide), [title for title in panels if title not in wide]) if row]
    if not rows:
        return False
    figure: Any = Figure(figsize=(13, 0.8 + 3.6 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), 1)
    legend: dict[str, Any] = {}
    for index, row in enumerate(rows):
        cells = grid[index].subgridspec(1, len(row))
        for column, title in enumerate(row):
            axes, unit = figure.add_subplot(cells[column]), _PANELS[title][1]
            _draw_panel(axes, title, unit, panels[title], _limit(results, unit))
            legend |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.suptitle(f"{results.device}: higher is better")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=120)
    return True
