"""Choosing the encoding of a sparse matrix's tile."""

import numpy as np

from arraystore.model.values import Cells
from arraystore.tiles.sparse import coo, csr
from arraystore.tiles.tile import Encoded, SparseEncoding

ENCODINGS: dict[str, SparseEncoding] = {
    "coo": coo,
    "csr": csr.Compressed(csr.CSR_ID),
    "csc": csr.Compressed(csr.CSC_ID),
    "csr-vi": csr.Compressed(csr.CSR_VI_ID),
}

# The most distinct values worth a table. Products look up one-byte codes as they go, but must expand
# wider ones first, and a row cannot be read without its tile's whole table.
_MOST_VALUES = {"auto": 1 << 12, "size": 1 << 20, "products": 1 << 8, "rows": 1 << 10}
# What a unit's branches cost a product, in bytes. COO has none, so it wins where lines are very short.
_UNIT_PRICE = 2
_WORTHWHILE = 0.85  # a table must bring the values down to this share of their size
_GLANCE = 4096


def encode(cells: Cells, option: str) -> Encoded:
    """Encode distinct cells as `option` names, or as suits it best if it is a workload."""
    if option in ENCODINGS:
        return ENCODINGS[option].encode(cells)
    lines = _lines(cells, option)
    indexed = _indexed(lines.cells.values, option)
    values = cells.values.nbytes
    branches = _UNIT_PRICE * lines.units if option == "products" else 0
    cost = lines.nbytes + branches + (indexed.nbytes if indexed else values)
    if cost >= lines.coo_bytes + values:
        return coo.encode(lines.cells)
    return csr.encode_lines(lines, indexed)


def _lines(cells: Cells, option: str) -> csr.Lines:
    """By rows or by columns. Storage order tells how the array will be read, so only size overrules it."""
    if option == "size":
        return min((csr.in_order(cells, major) for major in (0, 1)), key=lambda lines: lines.nbytes)
    if option == "rows":
        return csr.in_order(cells, 0)
    return csr.as_given(cells, 0) or csr.as_given(cells, 1) or csr.in_order(cells, 0)


def _indexed(values: np.ndarray, option: str) -> csr.Indexed | None:
    limit = min(_MOST_VALUES[option], int(len(values) * _WORTHWHILE))
    if values.itemsize == 1:
        return None
    # The table of counts may list values that no cell holds, which matters only in small tiles.
    if option != "size" and len(values) >= _GLANCE and (indexed := csr.index_counts(values)):
        return indexed
    if limit > _GLANCE and not csr.index_values(values[:_GLANCE], _GLANCE - 4):
        return None
    indexed = csr.index_values(values, limit)
    return indexed if indexed and indexed.nbytes <= values.nbytes * _WORTHWHILE else None
