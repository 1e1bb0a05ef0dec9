"""Opening an HDF5 file whose every node may be read."""

import h5py

from arraystore.formats.chunked.hdf5_datasets import check_self_contained
from arraystore.formats.incoming import Import, reading
from arraystore.runtime import budget
from arraystore.runtime.errors import UnsupportedError

_CACHE_BYTES = (
    8 << 20
)  # for each vector of a matrix: batches end inside chunks, which would be unpacked again


def opened(request: Import) -> h5py.File:
    source, cache = request.source, min(_CACHE_BYTES, request.job.memory // 16)
    links: dict[str, object] = {}
    with reading(f"{source} as HDF5"):
        file = request.hold(h5py.File(source, "r", rdcc_nbytes=cache))
        file.visititems_links(links.__setitem__)
        for name, link in links.items():
            if not isinstance(link, h5py.HardLink | h5py.SoftLink):
                raise UnsupportedError(
                    f"{name!r} in {source} is a link to another file, which is not followed"
                )
            if isinstance(link, h5py.HardLink) and isinstance(node := file[name], h5py.Dataset):
                check_self_contained(node, f"{name!r} in {source}")
    request.hold(budget.reserve(3 * cache))
    return file
