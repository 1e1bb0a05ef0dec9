"""The keywords of `import_file` and `export_file`, as types. Those functions document them."""

from collections.abc import Iterable
from typing import Literal, TypedDict

from numpy.typing import DTypeLike

from arraystore.write.save_options import ArrayOptions, Lengths

ExportFormat = Literal[
    "npy",
    "npz",
    "zarr",
    "netcdf",
    "hdf5",
    "tiledb",
    "lmdb",
    "csv",
    "tsv",
    "txt",
    "parquet",
    "mtx",
    "libsvm",
    "tns",
    "safetensors",
    "h5ad",
    "anndata_zarr",
]
ImportFormat = ExportFormat | Literal["mat", "10x"]
Columns = str | int | Iterable[str | int]  # names, or positions from 0


class TextOptions(TypedDict, total=False):
    """How to read delimited text. None leaves a choice to the file."""

    columns: Columns | None
    text: Columns | None
    header: bool | None
    delimiter: str | None
    decimal: Literal[".", ","] | None
    skip_rows: int
    missing: str | Iterable[str]
    text_encoding: str
    empty_rows: Literal["skip", "keep"] | None


class ImportOptions(ArrayOptions, TextOptions, total=False):
    dtype: DTypeLike | None
    row_shape: Lengths | None
    key_order: Literal["bytes", "decimal", "little"] | None
    base: Literal[0, 1] | None
    width: int | None
    shape: Lengths | None
    layer: str | None
    genome: str | None
    decode: bool


class ExportOptions(TypedDict, total=False):
    chunks: Lengths | None
    zarr_format: Literal[2, 3]
    netcdf_format: Literal[3, 4]
    sparse_format: Literal["csr", "coo"] | None
    base: Literal[0, 1]
    header: bool | None
    delimiter: str
    row_lists: bool | None
