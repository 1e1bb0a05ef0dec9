"""The encodings by name."""

import numpy as np

from arraystore.model.values import Cells
from arraystore.storage.refs import REF
from arraystore.tiles import columns, lossy
from arraystore.tiles.dense import bitplanes, delta, dictionary, frame, packed, plain, scaled, toc
from arraystore.tiles.sparse import alto, coo, hicoo, matrices
from arraystore.tiles.tile import (
    HEADER_BYTES,
    DenseEncoding,
    Encoded,
    Header,
    ValueFunction,
)

DENSE: dict[str, DenseEncoding] = {
    "plain": plain,
    "frame": frame,
    "scaled": scaled,
    "columns": columns,
    "dictionary": dictionary,
    "packed": packed,
    "delta": delta,
    "toc": toc,
}
_KEYED = {"alto": alto, "hicoo": hicoo}  # these follow the array's bit interleaving
SPARSE = matrices.ENCODINGS | _KEYED

NAMES = {encoding.ID: name for name, encoding in (DENSE | SPARSE).items()}
NAMES |= {**lossy.NAMES, bitplanes.ID: bitplanes.NAME}


def map_tile(block: np.ndarray, children: int, dtype: np.dtype, function: ValueFunction) -> bytes | None:
    """A dense tile's block under which the same pages hold `function` of each value, if its encoding allows that."""
    split = children * REF.itemsize
    header = Header.unpack(block[split:])
    meta = block[split + HEADER_BYTES :][: header.meta_size].tobytes()
    map_values = getattr(DENSE.get(NAMES.get(header.encoding, "")), "map_values", None)
    mapped = map_values and map_values(header, meta, dtype, function)
    if not mapped:
        return None
    return b"".join(
        [block.data[:split], mapped[0].pack(), mapped[1], block.data[split + HEADER_BYTES + len(meta) :]]
    )


def encode_sparse(cells: Cells, option: str, bits: tuple[int, ...]) -> Encoded:
    if option in _KEYED:
        return _KEYED[option].encode(cells, bits)
    if option == "coo" or len(cells.coords) != 2:
        return coo.encode(cells)
    return matrices.encode(cells, "auto" if option in DENSE else option)
