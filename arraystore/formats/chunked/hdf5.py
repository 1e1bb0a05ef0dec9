"""HDF5 files, through h5py. MATLAB 7.3 files are among them, and NetCDF-4 files are handed on."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import h5py

from arraystore.formats.attributes import are_numbers, is_text, pack
from arraystore.formats.binary.mat_values import Leaf, leaves
from arraystore.formats.chunked import matlab, netcdf
from arraystore.formats.chunked.cf import FILL, fill_code
from arraystore.formats.chunked.dimensions import own_dimensions
from arraystore.formats.chunked.hdf5_datasets import open_dataset, read_attrs
from arraystore.formats.incoming import Contents, Import, Member, check_readable, reading
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.formats.registry import FORMATS, load
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import StorageError, UnsupportedError
from arraystore.runtime.warning import warn
from arraystore.write.save_options import Lengths

_VERSIONS = ("v108", "latest")  # before 1.8, an attribute was limited to 64 KiB
_MOST_REPEATS = 100_000  # a few groups that link to each other twice over have very many paths


def read(request: Import, *, decode: bool = True) -> Contents:
    check_flag(decode, "decode")
    check_readable(source := request.source)
    with reading(f"{source} as HDF5"):
        file = request.hold(h5py.File(source, "r", rdcc_nbytes=0))  # reads follow the chunks, so no cache
    with reading(str(source)):
        if netcdf.is_netcdf(file):
            file.close()
            return load(FORMATS["netcdf"]).read(request, decode=decode)
        return _open_all(file, request, decode)


def _open_all(file: h5py.File, request: Import, decode: bool) -> Contents:
    source = request.source
    arrays: list[str] = []
    variables: dict[str, Leaf] = {}  # MATLAB's
    groups, unfollowed = [], []
    for path, node in _walk(file, source):
        if node is None:
            unfollowed.append(path)
        elif matlab.is_variable(node):
            variables.update(leaves(path, matlab.value_of(node)))
        elif isinstance(node, h5py.Group):
            groups.append(path)
        elif isinstance(node, h5py.Dataset) and not netcdf.is_bare_dimension(node):
            arrays.append(path)

    def open_one(name: str) -> Member:
        label = f"{name!r} in {source}"
        if name in variables:
            return variables[name](name, label)
        return open_dataset(name, file[name], label, decode=decode)

    opened = request.open_members([*arrays, *variables], open_one)
    if request.wanted is None and unfollowed:
        warn(f"the soft or external links {unfollowed} in {source} are not followed")
    for group in groups:
        keys = [key for key in file[group].attrs if not key.startswith(matlab.PREFIX)]
        request.warn_of_group(group, keys, opened)
    return Contents(opened, read_attrs(file, str(source)))


def _walk(file: h5py.File, source: Path) -> Iterator[tuple[str, h5py.HLObject | None]]:
    """Every path that has no loop, and what is there. That is None for a soft or external link.

    h5py's own walk enters a group once, however many links lead to it.
    """
    entered: set[h5py.Group] = set()
    repeats = 0

    def within(
        group: h5py.Group, prefix: str, above: tuple[h5py.Group, ...]
    ) -> Iterator[tuple[str, h5py.HLObject | None]]:
        nonlocal repeats
        repeats += len(group) if group in entered else 0
        if repeats > _MOST_REPEATS:
            raise UnsupportedError(
                f"the hard links in {source} repeat over {_MOST_REPEATS:,} names; "
                "copy the datasets to a file without them"
            )
        entered.add(group)
        for name in sorted(group):
            node = netcdf.hard_linked(group, name)
            is_group = isinstance(node, h5py.Group)
            if is_group and (node in above or prefix + name in matlab.INTERNAL):
                continue
            yield prefix + name, node
            if is_group and not matlab.is_variable(node):
                yield from within(node, f"{prefix}{name}/", (*above, node))

    return within(file["/"], "", (file["/"],))


def write(target: Path, export: Export, *, chunks: Lengths | None = None) -> None:
    export.check_paths("HDF5")
    export.check_dtypes("HDF5", "mM")
    shapes = [array.chunks(chunks) for array in export.arrays]
    file = h5py.File(target, "x", libver=_VERSIONS, rdcc_nbytes=0)
    try:
        file.attrs.update(_packed(export.attrs))
        for array, shape in zip(export.arrays, shapes, strict=True):
            _write_dataset(file, array, shape)
        netcdf.attach_dimensions(file, export.arrays)
    finally:
        try:
            file.close()
        except RuntimeError as error:  # as on a full disk
            raise StorageError(f"HDF5 could not write the export: {error}") from error


def _write_dataset(file: h5py.File, array: Outgoing, chunks: tuple[int, ...]) -> None:
    dataset = file.create_dataset(
        array.name,
        array.shape,
        array.dtype,
        chunks=chunks if array.shape and all(array.shape) else None,
        fillvalue=array.fill_value,
    )
    dimensions, attrs = own_dimensions(array)
    dataset.attrs.update(_packed(attrs if any(dimensions) else array.attrs))
    if (code := fill_code(attrs, array.dtype)) is not None:
        dataset.attrs[FILL] = code
    for key, values in array.chunk_blocks(chunks, skip_unwritten=array.has_fill(dataset.fillvalue)):
        dataset[key] = values


def _packed(attrs: Mapping[str, object]) -> dict[str, object]:
    """Attributes that netCDF or MATLAB would take for the structure of this file stay out of their sight."""
    hidden = netcdf.bookkeeping(dict(attrs)) | {key for key in attrs if key.startswith(matlab.PREFIX)}
    return pack(attrs, lambda key, value: key not in hidden and _is_native(key, value))


def _is_native(key: str, value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    uniform = are_numbers(items) or all(map(is_text, items)) or all(type(item) is bool for item in items)
    return bool(items) and uniform and len(key) < 1000
