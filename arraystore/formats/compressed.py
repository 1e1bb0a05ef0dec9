"""A CSR or CSC matrix of an imported file, whose errors name the file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from arraystore.formats.incoming import reading, storable_dtype
from arraystore.model.values import Cells
from arraystore.read.catalog.options import check_shape
from arraystore.write.sparse.batches import Batches, from_vectors


def compressed_entries(indptr: Any, indices: Any, data: Any, shape: Any, order: str, label: str) -> Batches:
    """`order` is "row" for CSR and "column" for CSC."""
    shape, dtype = check_shape(shape), storable_dtype(data.dtype, label)
    entries = from_vectors(indptr, indices, data, shape, dtype, order, label)

    def batches() -> Iterator[Cells]:
        with reading(label):
            yield from entries.batches()

    return replace(entries, batches=batches)
