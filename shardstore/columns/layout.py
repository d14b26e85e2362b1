"""Which columns a group of samples has, and how each sample is made from them."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..base.values import Path
from ..tree.leaves import LeafType, carrier
from ..tree.nodes import Nodes, compact_json, leaf_numbers, nodes_from_json, nodes_to_json

POOLED = -1  # in place of a column's number: the leaf is in the sample's pool


class Structure(NamedTuple):
    """A sample's structure, and the column that holds each of its leaves."""

    nodes: Nodes
    columns: dict[int, int]  # by node number

    def text(self) -> str:
        return compact_json({"nodes": nodes_to_json(self.nodes), "columns": list(self.columns.values())})

    @classmethod
    def parse(cls, text: str | bytes) -> "Structure":
        fields = json.loads(text)
        nodes = nodes_from_json(fields["nodes"])
        return cls(nodes, dict(zip(leaf_numbers(nodes), fields["columns"], strict=True)))


class ColumnSpec(NamedTuple):
    """What a column holds. The role is "field", or one of the three below."""

    role: str
    path: Path
    type: LeafType

    @property
    def itemsize(self) -> int:
        return carrier(self.type).itemsize


STRUCTURE = ColumnSpec("structure", (), LeafType("text", "str", 1))  # each sample's Structure
POOL = ColumnSpec("pool", (), LeafType("text", "bytes", 1))  # its leaves that have no column
CHOICES = ColumnSpec("choices", (), LeafType("numpy", "|u1", 1))  # its byte for each choice in the one Structure
FEATURES = ("choices", "lists", "tiles")  # of layouts, which some earlier release cannot read


@dataclass(frozen=True)
class Layout:
    """Samples with equal layouts can share a table."""

    columns: tuple[ColumnSpec, ...]
    form: str | None  # the Structure of every sample; None if a "structure" column holds them
    linked: bool = False  # a container is reached by two paths, so a field may need any column
    tiles: tuple[tuple[int, tuple[int, ...]], ...] = ()  # the columns that are stored in tiles, each with their shape

    def tile(self, column: int) -> tuple[int, ...] | None:
        return dict(self.tiles).get(column)

    @cached_property
    def structure(self) -> int | None:
        return self.columns.index(STRUCTURE) if STRUCTURE in self.columns else None

    @cached_property
    def pool(self) -> int | None:
        return self.columns.index(POOL) if POOL in self.columns else None

    @cached_property
    def choices(self) -> int | None:
        return self.columns.index(CHOICES) if CHOICES in self.columns else None

    def to_json(self) -> dict[str, Any]:
        columns = [{"role": spec.role, "path": spec.path, **spec.type._asdict()} for spec in self.columns]
        return {"columns": columns, "form": self.form, "linked": self.linked} | (
            {"tiles": self.tiles} if self.tiles else {}
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        columns = tuple(
            ColumnSpec(spec["role"], tuple(spec["path"]), LeafType(spec["family"], spec["dtype"], spec["ndim"]))
            for spec in fields["columns"]
        )
        tiles = tuple((column, tuple(shape)) for column, shape in fields.get("tiles", ()))
        return cls(columns, fields["form"], fields["linked"], tiles)
