"""The page encodings of sparse tensors, which follow the array's bit interleaving."""

from arraystore.model.values import Cells
from arraystore.tiles.sparse import alto, hicoo
from arraystore.tiles.tile import Encoded

ENCODINGS = {"alto": alto, "hicoo": hicoo}


def encode(cells: Cells, option: str, bits: tuple[int, ...]) -> Encoded:
    """Encode distinct cells. They may be in any order, but are smallest in that of the keys that `bits` gives."""
    return ENCODINGS[option].encode(cells, bits)
