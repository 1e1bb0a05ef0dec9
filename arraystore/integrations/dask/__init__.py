"""Dask: stored arrays as Dask arrays and back, and a distributed client as the operators' cluster."""

from arraystore.runtime.exports import optional_import

with optional_import("this needs the dask and distributed packages", "dask"):
    import dask.array  # noqa: F401
    import distributed  # noqa: F401

from arraystore.integrations.dask.cluster import DaskCluster
from arraystore.integrations.dask.reader import to_dask
from arraystore.integrations.dask.writer import as_source

__all__ = ["DaskCluster", "as_source", "to_dask"]
