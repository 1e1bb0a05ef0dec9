"""The engine "arraystore" of `xarray.open_dataset`."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr

from arraystore.face.store import Store

_DECODERS = ("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords", "use_cftime")


class Backend(xr.backends.BackendEntrypoint):
    description = "Open a version of an arraystore store"
    open_dataset_parameters = ("filename_or_obj", "drop_variables", "version", *_DECODERS)

    def guess_can_open(self, filename_or_obj: object) -> bool:
        is_path = isinstance(filename_or_obj, str | os.PathLike)
        return is_path and str(filename_or_obj).rstrip("/").endswith(".arr")

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        version: int | str | None = None,
        **decoders: object,
    ) -> xr.Dataset:
        """The `decoders` are xarray's own, and apply to arrays with CF attributes that xarray did not write."""
        from arraystore.integrations.xarray.reader import to_xarray

        if unknown := decoders.keys() - set(_DECODERS):
            raise TypeError(f"the arraystore engine takes no option {min(unknown)!r}")
        store = Store(filename_or_obj, version=version)
        dataset = to_xarray(store, drop_variables, decoders)
        # xarray names Dask's tasks after its caller's keywords and the folder's time, which a commit leaves alone.
        # Dask would take two versions' chunks for the same, and a backend has no other way to tell them apart.
        caller = sys._getframe(1).f_locals
        if (chunks := caller.get("chunks")) is not None:
            caller["kwargs"]["version"] = store._session.head.version.id
            for variable in dataset.variables.values():
                # Pages are small, so any chunks read well, and xarray need not warn of those that were asked for.
                preferred = variable.encoding.get("preferred_chunks", {})
                for dim in chunks if isinstance(chunks, Mapping) else list(preferred) * (chunks != "auto"):
                    preferred.pop(dim, None)
        if caller.get("create_default_indexes") is False:
            close, dataset = dataset._close, dataset.drop_indexes(list(dataset.xindexes))
            dataset.set_close(close)
        return dataset
