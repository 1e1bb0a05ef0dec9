"""Dask: stored arrays as Dask arrays and back, and a distributed client as the operators' cluster."""

try:
    import dask.array  # noqa: F401
    import distributed  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this needs the dask and distributed packages; in arraystore's source folder, run: pip install '.[dask]'",
        name=error.name,
    ) from error

from arraystore.integrations.dask.cluster import DaskCluster
from arraystore.integrations.dask.reader import to_dask
from arraystore.integrations.dask.writer import as_source

__all__ = ["DaskCluster", "as_source", "to_dask"]
