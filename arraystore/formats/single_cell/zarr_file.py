"""Opening a Zarr folder or zip whose every node may be read."""

import base64
import json
from contextlib import closing
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, WrapperStore, ZipStore

from arraystore.formats.incoming import Import, reading
from arraystore.formats.single_cell.signs import zarr_root
from arraystore.runtime import allowances
from arraystore.runtime.errors import UnsupportedError


def opened(request: Import) -> zarr.Group:
    source = request.source
    with reading(f"{source} as Zarr"):
        store = LocalStore(source, read_only=True) if source.is_dir() else ZipStore(source, mode="r")
        root = zarr.open_group(_Checked(store), path=zarr_root(source), mode="r", use_consolidated=False)
    request.hold(closing(store))
    return root


class ReadAhead:
    """A vector that is read in order, in slices shorter than its chunks. It holds the rest of the last one."""

    def __init__(self, vector: zarr.Array) -> None:
        self._vector, self.shape, self.dtype = vector, vector.shape, vector.dtype
        self._start, self._held = 0, np.empty(0, vector.dtype)

    def __getitem__(self, key: slice) -> np.ndarray:
        start, stop, _ = key.indices(self.shape[0])
        if not self._start <= start <= stop <= self._start + len(self._held):
            ahead = min(-stop % self._vector.chunks[0], allowances.BLOCK.count(self.dtype.itemsize))
            self._start, self._held = start, self._vector[start : stop + ahead]
        found = self._held[start - self._start : stop - self._start].copy()
        if stop == self.shape[0]:
            self._held = found[:0].copy()
        return found


class _Checked(WrapperStore):
    """Sees each array's metadata before Zarr does."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is None or not key.endswith((".zarray", "zarr.json")):
            return found
        node = json.loads(found.to_bytes())
        codecs = [node.get("compressor"), *(node.get("filters") or ())]
        if any(codec and codec["id"] == "pickle" for codec in codecs):
            raise UnsupportedError(f"{key.rpartition('/')[0]!r} holds pickled data, which is never loaded")
        if isinstance(kind := node.get("data_type"), dict) and kind["name"] == "struct":
            return prototype.buffer.from_bytes(json.dumps(_as_structured(node)).encode())
        return found


def _as_structured(node: dict[str, Any]) -> dict[str, Any]:
    """Records in their older spelling, the only one that Zarr 3.1 reads. It takes them to be little-endian."""
    if '"endian": "big"' in json.dumps(node["codecs"]):
        return node
    fields = [[each["name"], each["data_type"]] for each in node["data_type"]["configuration"]["fields"]]
    kind = {"name": "structured", "configuration": {"fields": fields}}
    dtype = zarr.dtype.parse_dtype(kind, zarr_format=3).to_native_dtype()
    fill = np.array(tuple(node["fill_value"][name] for name, _ in fields), dtype)
    return node | {"data_type": kind, "fill_value": base64.b64encode(fill.tobytes()).decode()}
