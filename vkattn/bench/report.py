"""The results as Markdown."""

import itertools
from collections.abc import Iterable, Sequence

from vkattn.bench.results import Comparison, Measurement, Results
from vkattn.bench.sizes import LARGE


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{digits(seconds * scale)} {unit}"


def digits(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1e-3 else f"{value:.6f}"


def rate(measurement: Measurement) -> str:
    return "" if measurement.rate is None else f"{digits(measurement.rate)} {measurement.unit}"


def _figure(measurement: Measurement, comparison: Comparison) -> str:
    if measurement.failure is not None:
        return "wrong" if measurement.failure.startswith("WRONG") else "none"
    if comparison.metric == "memory":
        return f"{digits((measurement.peak_bytes or 0) / 2**20)} MiB"
    as_rate = comparison.metric == "rate" or (measurement.unit == "TFLOP/s" and comparison.metric == "speed")
    return rate(measurement) if as_rate and not _differs_in_work(comparison) else duration(measurement.seconds)


def _differs_in_work(comparison: Comparison) -> bool:
    """Times of different works are compared: their rates would not show the ratio."""
    return comparison.metric == "speed" and len({key.partition(": ")[2] for key in comparison.pairs[0]}) > 1


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = (header, ["---"] * len(header), *rows)
    return ["| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines] + [""]


def _comparison_cells(results: Results, comparison: Comparison) -> list[str]:
    value, sides = results.outcome(comparison)
    ours, theirs = sides[0]
    suffix = " s" if comparison.metric == "seconds" else "×"
    figures = ["" if side is None or len(sides) > 1 else _figure(side, comparison) for side in (ours, theirs)]
    bound = "≤ " * comparison.lower_is_better
    return [
        comparison.title,
        figures[0],
        "" if theirs is None else theirs.subject,
        figures[1],
        "" if value is None or (theirs is None and comparison.goal is None) else f"{value:.2f}{suffix}",
        *("" if target is None else f"{bound}{target:g}{suffix}" for target in (comparison.floor, comparison.goal)),
        comparison.verdict(value),
    ]


def comparison_tables(results: Results) -> str:
    """Floors and goals are set for the large sizes, and are shown only there."""
    header = ["Work", "vkattn", "Against", "Its figure", "Ratio", "Floor", "Goal", "Verdict"]
    width = len(header) if results.sizes == LARGE.name else header.index("Floor")
    lines = []
    for group, comparisons in itertools.groupby(results.comparisons, lambda comparison: comparison.group):
        rows = (_comparison_cells(results, comparison)[:width] for comparison in comparisons)
        lines += [f"## {group}", "", *_table(header[:width], rows)]
    return "\n".join(lines)


def _measurement_cells(measurement: Measurement) -> list[str]:
    if measurement.failure is not None:
        return [measurement.work, measurement.subject, "", "", "", "", measurement.failure]
    spread = (max(measurement.samples) - min(measurement.samples)) / measurement.seconds
    figures = [duration(measurement.seconds), rate(measurement), f"{spread:.0%}", f"{measurement.error:.1e}"]
    return [measurement.work, measurement.subject, *figures, measurement.way]


def markdown(results: Results) -> str:
    header = ["Work", "By", "Time", "Rate", "Spread", "Error", "How"]
    return "\n".join(
        [
            f"# vkattn on {results.device}",
            "",
            f"{results.driver}; {results.sizes} sizes; {results.date}; measured in {results.seconds:.0f} s.",
            "",
            *(f"- {name}: {description}" for name, description in results.subjects.items()),
            "",
            comparison_tables(results),
            "## Measurements",
            "",
            *_table(header, map(_measurement_cells, results.measurements.values())),
        ]
    )
