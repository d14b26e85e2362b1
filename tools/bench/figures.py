"""Medians, spreads and Markdown tables."""

import math
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple


class Column(NamedTuple):
    """A figure in a table, shown in multiples of `unit`. Sizes are shown without their spread."""

    title: str
    figure: str
    unit: float = 1
    spread: bool = True


def megabytes(title: str, figure: str) -> Column:
    return Column(f"{title}, MB", figure, 1e6, spread=False)


def median(result: dict[str, Any] | None, figure: str) -> float:
    """Return NaN if the figure is missing or the contender failed, so that no ratio can be made of it."""
    if result is None or "failed" in result or figure not in result:
        return math.nan
    return statistics.median(result[figure])


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)


def _cell(result: dict[str, Any], column: Column) -> str:
    values = result.get(column.figure, "")
    if isinstance(values, str):
        return values
    low, middle, high = (number(pick(values) / column.unit) for pick in (min, statistics.median, max))
    return f"{middle} ({low}-{high})" if column.spread and len(values) > 1 else middle


def table(results: dict[str, dict[str, Any]], *columns: Column) -> str:
    """Return a row for each contender of each workload, and under the table the reason for each failure."""
    rows, failures = [], []
    for workload, contenders in results.items():
        for name, result in contenders.items():
            label = f"{name} **(failed)**" if "failed" in result else name
            rows.append([workload, label, *(_cell(result, column) for column in columns)])
            if "failed" in result:
                failures.append(f"\n\n{name} failed on `{workload}`: {result['failed']}")
    return markdown(["Workload", "Contender", *(column.title for column in columns)], rows) + "".join(failures)
