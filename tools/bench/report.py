"""The results as Markdown: the targets, then the details, then the machine."""

from typing import Any

from . import targets
from .figures import markdown
from .sections import SECTIONS


def report(results: dict[str, Any]) -> str:
    parts = [
        "## Targets",
        f"With the workloads at {results['scale']:g}x their size. A ratio is the median of each round's; speeds are "
        "those of later epochs with a warm page cache. "
        "The details give the median, and in brackets the least and the most of the rounds.",
        markdown(["Workload", "Work", "Target", "Measured", "Result"], targets.rows(results["sections"])),
    ]
    for name, section in SECTIONS.items():
        if measured := results["sections"].get(name):
            parts += [f"## {name.capitalize()}", section.__doc__, section.details(measured)]
    parts += ["## Hardware and versions", markdown(["Part", "Description"], results["setup"].items())]
    return "\n\n".join(parts) + "\n"
