"""A store's size and schema, from its manifest alone."""

from dataclasses import asdict
from typing import Any

from ..base.sizes import format_size
from ..columns.schema import MAX_FIELDS
from ..errors import printable
from ..store.store import Store, view_of
from ..store.versions import versions_of

_MAX_ROWS = 60


def describe(store: Store) -> dict[str, Any]:
    """Return the facts that `shardstore info --json` prints."""
    catalog = view_of(store).catalog
    return {
        "url": catalog.name,
        "format": catalog.stores[0][1].format,
        "samples": len(store),
        "shards": len(catalog.entries),
        "bytes": sum(entry.bytes for entry in catalog.entries),
        "stored_bytes": sum(entry.stored for entry in catalog.entries),
        "version": store.version,
        "versions": [{"version": one.name, "samples": one.samples} for one in versions_of(catalog.stores[0][1])],
        "classes": list(catalog.schema.classes),
        "schema": {name: asdict(field) for name, field in store.schema.items()},
        "schema_complete": catalog.schema.complete,
    }


def render(facts: dict[str, Any]) -> list[str]:
    """Return the facts as a few lines and a table."""
    rows = [("field", "kind", "dtype", "shape", "samples", "size")]
    for name, field in facts["schema"].items():
        for variant in (field, *field["variants"]):
            shape = f"[{', '.join('*' if length is None else str(length) for length in variant['shape'])}]"
            kind = variant["kind"] + ", grad" * variant["requires_grad"]
            figures = (f"{variant['samples']:,}", format_size(variant["nbytes"]))
            rows.append((printable(name[:60]), kind, printable(variant["dtype"][:40]), shape, *figures))
    shown = rows[: _MAX_ROWS + 1]
    widths = [max(map(len, column)) for column in zip(*shown)]
    table = ["  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<<>>", widths)) for row in shown]
    lines = [
        facts["url"],
        f"  samples  {facts['samples']:,}",
        f"  format   {facts['format']}",
        f"  shards   {facts['shards']:,}",
        f"  size     {format_size(facts['stored_bytes'])} stored, {format_size(facts['bytes'])} decoded",
        f"  version  {facts['version']}",
        *(f"  earlier  {one['version']}  {one['samples']:,} samples" for one in facts["versions"][-2::-1]),
        *([f"  classes  {', '.join(facts['classes'][:10])}"] if facts["classes"] else []),
        "",
        *table,
    ]
    if len(shown) < len(rows) or not facts["schema_complete"]:
        lines.append(f"... and more fields, which are all stored; --json lists the largest {MAX_FIELDS}.")
    if any("*" in row[3] for row in shown):
        lines.append("* varies between samples")
    return lines
