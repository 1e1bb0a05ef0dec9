"""Checks on batches of the `arrays` fixture."""

from collections import namedtuple

import pytest
import torch

quiet = pytest.mark.filterwarnings(
    "ignore:Sparse CSR tensor support", "ignore:Sparse invariant", "ignore:This DataLoader will"
)


def rows_of(batches, model):
    """Each batch's row numbers, once its dense and sparse parts are found to match them."""
    found = []
    for dense, csr, rows in batches:
        assert (type(dense), dense.layout, csr.layout) == (torch.Tensor, torch.strided, torch.sparse_csr)
        assert dense.tolist() == csr.to_dense().tolist() == model[rows.numpy()].tolist()
        found.append(rows.tolist())
    return found


def flat(batches):
    return [row for batch in batches for row in batch]


Pair = namedtuple("Pair", "first second")
