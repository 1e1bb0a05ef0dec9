"""How to tell single-cell data from other HDF5 files, Zarr groups and folders."""

import re
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from arraystore.face.store import Store
from arraystore.model.conventions import TABLE

_FRAME = re.compile(rb'"encoding-type":\s*"dataframe"')


def format_of(path: Path, container: str | None) -> str | None:
    """`container` is the format that the path seems to have. Damage is left for a reader to report."""
    with suppress(OSError, KeyError, RuntimeError, zipfile.BadZipFile):
        if container == "hdf5" and find_spec("h5py"):
            return _of_hdf5(path)
        if container in ("zarr", None) and zarr_root(path) is not None:
            return "anndata_zarr"
        if container is None and matrix_files(path):
            return "10x"
    return None


def is_annotated(store: Store) -> bool:
    return all(name in store and TABLE in store[name].attrs for name in ("obs", "var"))


def _of_hdf5(path: Path) -> str | None:
    import h5py

    with h5py.File(path, "r") as file:
        if file.attrs.get("encoding-type") in ("anndata", b"anndata"):
            return "h5ad"
        groups = (file[key] for key in file if isinstance(file.get(key, getlink=True), h5py.HardLink))
        is_10x = any(isinstance(each, h5py.Group) and {"barcodes", "indptr"} <= set(each) for each in groups)
        return "10x" if is_10x else None


def zarr_root(path: Path) -> str | None:
    """Where the AnnData is in a folder or zip: at the top or, if a folder was zipped, inside that."""

    def holds(root: Path | zipfile.Path) -> bool:
        files = (root / "obs" / name for name in ("zarr.json", ".zattrs"))
        return any(each.is_file() and _FRAME.search(each.read_bytes()) for each in files)

    if path.is_dir():
        return "" if holds(path) else None
    with zipfile.ZipFile(path) as archive:
        top = zipfile.Path(archive)
        return "" if holds(top) else next((each.name for each in top.iterdir() if holds(each)), None)


def matrix_files(folder: Path) -> list[Path]:
    """Those of a 10x folder, or else of its folder for each genome."""
    for place in ("", "*/") if folder.is_dir() else ():
        found = [each for end in ("", ".gz") for each in folder.glob(f"{place}*matrix.mtx{end}")]
        if found := sorted(each for each in found if not each.name.startswith(".")):
            return [each for each in found if each.with_suffix("") not in found]  # or it has been unpacked
    return []
