"""The page encodings of sparse tensors, which follow the array's bit interleaving."""

from typing import Any

from arraystore.encodings import alto, hicoo
from arraystore.encodings.tile import Encoded
from arraystore.values import Cells

ENCODINGS: dict[str, Any] = {"alto": alto, "hicoo": hicoo}


def encode(cells: Cells, option: str, bits: tuple[int, ...]) -> Encoded:
    """Encode distinct cells. They may be in any order, but are smallest in that of the keys that `bits` gives."""
    return ENCODINGS[option].encode(cells, bits)
