"""A Lance table with one column of fixed-size lists. It chooses its own pages, and caches only metadata."""

from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow

from tools.bench.peers.system import RowCall, System, UpdateCall, in_sorted_order

_ENCODING = {"lance-encoding:compression": "lz4", "lance-encoding:bss": "on"}  # bss is its byte shuffle


def _to_table(data: np.ndarray) -> Any:
    column = pyarrow.FixedSizeListArray.from_arrays(data.reshape(-1), data.shape[1])
    schema = pyarrow.schema([pyarrow.field("v", column.type, nullable=False, metadata=_ENCODING)])
    return pyarrow.table([column], schema=schema)


def _to_matrix(table: Any) -> np.ndarray:
    parts = [chunk.flatten().to_numpy() for chunk in table["v"].chunks]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(len(table), -1)


class Lance(System):
    name = "Lance"
    packages = ("pylance", "pyarrow")
    crash_safe = True

    def write(self, folder: Path, data: np.ndarray) -> None:
        lance.write_dataset(_to_table(data), folder / "x.lance")

    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        self.matrix = lance.dataset(folder / "x.lance", metadata_cache_size_bytes=cache_bytes)
        self.length = self.matrix.count_rows()

    def read_slice(self, start: int, stop: int) -> np.ndarray:
        count = stop - start
        return _to_matrix(self.matrix.to_table(offset=start, limit=count, batch_size=count))

    def read_cells(self, cells: list[tuple[int, int]]) -> list[Any]:
        return [_to_matrix(self.matrix.take([row]))[0, column] for row, column in cells]

    def row_calls(self) -> dict[str, RowCall]:
        def take(rows: np.ndarray) -> np.ndarray:
            return _to_matrix(self.matrix.take(rows))

        return {"take": take, "take, sorted": in_sorted_order(take)}

    def update_calls(self) -> dict[str, UpdateCall]:
        return {}  # an update moves its rows to the end, so the table would no longer be the matrix

    def write_row(self, row: int, values: np.ndarray) -> int:
        """Append the row, for the same reason. This is Lance's cheapest commit."""
        self.matrix.insert(_to_table(values[None]))
        self.length += 1
        return self.length - 1


SYSTEMS = [Lance()]
