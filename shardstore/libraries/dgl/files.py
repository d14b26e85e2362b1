"""DGL's binary form: the files of dgl.save_graphs, and the description inside a pickled graph."""

import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...base.values import TORCH_CARRIERS, Array, Foreign, TensorData
from ...errors import SourceError
from ...sources.bytestream import Stream
from ...sources.failures import counts, damaged, rejecting
from ...sources.job import Job
from ...sources.registry import Kind
from ..numpy.pickles import from_bytes
from .parts import Topology, graph_form

COO, CSR, CSC = 1, 2, 3

_FILE = 0xDD2E4FF046B4A13F
_ARRAY = 0xDD5E40F096B4A13F
_HETEROGRAPH = 0xDD589FBE35224ABF
_METAGRAPH = 0xDD3C5FFE20046ABF
_RELATION = 0xDD2E60F0F6B4A127
_COO_MATRIX = 0xDD61FFD305DFF127
_CSR_MATRIX = 0xDD6CD31205DFF127
_HEADER_BYTES = 4096
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}

Edges = tuple[Array, Array]


def _in_id_order(first: Array, second: Array, ids: Array) -> Edges:
    if not ids.size:
        return first, second
    order = np.argsort(ids)
    if not (ids.shape == first.shape == second.shape and np.array_equal(ids[order], np.arange(len(ids)))):
        raise damaged("a graph's edge ids are not those of its edges")
    return first[order], second[order]


def edges_of_csr(bounds: Array, columns: Array, ids: Array) -> Edges:
    """Return the rows and columns of a compressed adjacency matrix, in the order of the edges' ids."""
    if (
        bounds.ndim != 1
        or not len(bounds)
        or bounds[0]
        or bounds[-1] != len(columns)
        or (bounds[1:] < bounds[:-1]).any()
    ):
        raise damaged("a graph's adjacency matrix does not fit together")
    return _in_id_order(np.repeat(np.arange(len(bounds) - 1, dtype=columns.dtype), np.diff(bounds)), columns, ids)


class Decoder:
    """Reads DGL's structures, each of which starts with its own magic number."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def expect(self, magic: int) -> None:
        if self.stream.number(8) != magic:
            raise damaged(f"DGL's data makes no sense at byte {self.stream.tell() - 8:,}")

    def each(self) -> range:
        """Read the length of a list."""
        self.stream.check_length(count := self.stream.number(8))
        return range(count)

    def integers(self) -> list[int]:
        return np.frombuffer(self.stream.take(8 * len(self.each())), "<i8").tolist()

    def text(self) -> str:
        with rejecting("a name", UnicodeError):
            return self.stream.take(self.stream.number(8)).decode()

    def tensor(self) -> TensorData:
        self.expect(_ARRAY)
        ndim, code, bits, lanes = struct.unpack("<16xIBBH", self.stream.take(24))
        dtype = f"{_TYPE_NAMES.get(code)}{bits}"
        if dtype not in TORCH_CARRIERS or lanes != 1 or ndim > 64:
            raise damaged("a tensor in it has no known type")
        shape, carrier = counts([self.stream.number(8) for _ in range(ndim)]), TORCH_CARRIERS[dtype]
        if self.stream.number(8) != (size := math.prod(shape) * carrier.itemsize):
            raise damaged("a tensor's shape does not match the size of its data")
        return TensorData(from_bytes(self.stream.take(size), carrier, shape), dtype)

    def features(self) -> dict[str, TensorData]:
        return {self.text(): self.tensor() for _ in self.each()}

    def matrix(self, compressed: bool) -> Edges:
        self.expect(_CSR_MATRIX if compressed else _COO_MATRIX)
        self.stream.take(16)  # its shape
        arrays = [self.tensor().array for _ in range(3)]
        self.stream.take(1 if compressed else 2)  # whether it is sorted
        return edges_of_csr(*arrays) if compressed else _in_id_order(*arrays)

    def metagraph(self) -> list[tuple[int, int]]:
        """Read the graph whose nodes are the node types, and whose edges are the edge types."""
        self.expect(_METAGRAPH)
        sources, targets = self.matrix(compressed=True)
        return list(zip(sources.tolist(), targets.tolist()))

    def relation(self) -> Edges:
        """Read the edges of one type, which may be there in several forms."""
        self.expect(_RELATION)
        saved, is_mask = self.stream.number(4), self.stream.number(4)
        self.stream.take(8)  # the forms that it was allowed to take
        found = []
        for form in (COO, CSR, CSC):
            if saved & 1 << (form - 1) if is_mask else saved == form:
                self.metagraph()
                first, second = self.matrix(compressed=form != COO)
                found.append((second, first) if form == CSC else (first, second))
        if not found:
            raise damaged("a graph has its edges in no known form")
        return found[0]

    def graph(self) -> Foreign:
        self.expect(_HETEROGRAPH)
        ends, edges = self.metagraph(), [self.relation() for _ in self.each()]
        topology = Topology(self.integers(), ends, edges)
        ndata, edata = ([self.features() for _ in self.each()] for _ in range(2))
        node_names, edge_names = ([self.text() for _ in self.each()] for _ in range(2))
        return graph_form(topology, (node_names, edge_names), ndata, edata)


def _read(stream: Stream, job: Job) -> Iterator[Any]:
    """Yield the graphs and the labels, as dgl.load_graphs does."""
    job.note("dgl.save_graphs")
    _, version, _, count = struct.unpack_from("<4Q", stream.take(_HEADER_BYTES))
    if version != 2:
        raise SourceError(
            f"it is in version {version} of DGL's format, and only 2 is read", advice="Load it and save it again."
        )
    stream.take(8)  # where the labels end
    decoder = Decoder(stream)
    labels = decoder.features()
    graphs = [decoder.graph() for _ in range(count)]
    stream.take(8 * count + 24)  # a table of where each graph starts
    if stream.ahead(1):
        raise damaged("bytes follow its last graph")
    yield graphs, labels


KINDS = [Kind("dgl", _read, lambda head: int.from_bytes(head[:8], "little") == _FILE, suffixes="dgl")]
