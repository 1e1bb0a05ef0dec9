"""The encodings by name, and the choice among them."""

import numpy as np

from arraystore.encodings import coo, frame, plain
from arraystore.encodings.tile import DenseEncoding, Encoded, SparseEncoding
from arraystore.errors import InvalidError
from arraystore.values import Cells

DENSE: dict[str, DenseEncoding] = {"plain": plain, "frame": frame}
SPARSE: dict[str, SparseEncoding] = {"coo": coo}

NAMES = {encoding.ID: name for name, encoding in (DENSE | SPARSE).items()}


def check_encoding(option: object) -> str:
    choices = ["auto", *DENSE]
    if not isinstance(option, str) or option not in choices:
        raise InvalidError(f"unknown encoding {option!r}; choose from {', '.join(choices)}")
    return option


def encode_dense(matrix: np.ndarray, option: str) -> Encoded:
    """A tile that the chosen encoding cannot shrink is stored plain."""
    return DENSE["frame" if option == "auto" else option].encode(matrix) or plain.encode(matrix)


def encode_sparse(cells: Cells) -> Encoded:
    return coo.encode(cells)
