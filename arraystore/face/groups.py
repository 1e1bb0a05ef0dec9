"""`Groups`: the rows of an array or expression, grouped by their labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from arraystore.engine.graph.nodes import Node, shared
from arraystore.engine.plan import shape_of, source_of
from arraystore.engine.sources.stored import InMemory
from arraystore.ops.expressions import builders
from arraystore.ops.order.distinct import Distinct
from arraystore.ops.order.grouped import Grouped
from arraystore.ops.order.searching import Lookup
from arraystore.read.indexing.masks import unmasked
from arraystore.read.sparse.results import check_dense
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job

_LABELS_AT_ONCE = 1 << 16


class Groups:
    """What `groupby` gives. A statistic has a row for each of the distinct `labels`, which are sorted.

    It is a NumPy array for a stored array, and an expression for an expression. A NaN makes its group's result NaN,
    unless `skipna` is true. Labels that are NaN form one group, the last.
    """

    labels: np.ndarray

    def __init__(self, table: Node, labels: Node | ArrayLike, deliver: Callable[[Node], Any]) -> None:
        own = labels if isinstance(labels, Node) else unmasked(labels)
        shape, given = shape_of(table), shape_of(own) if isinstance(own, Node) else own.shape
        if not shape or given != shape[:1]:
            raise InvalidError(
                f"labels must be a vector with one label for each row of shape {shape}, not shape {given}"
            )
        self._table, self._deliver, job = builders.numbered(table), deliver, Job.begin()
        if isinstance(own, np.ndarray) and (own.dtype.kind not in "biufmM" or own.itemsize > 8):
            self.labels, codes, self._sizes = np.unique(own, return_inverse=True, return_counts=True)
            self._codes = builders.constant(codes.astype(np.min_scalar_type(len(self.labels))))
            return
        source = InMemory(own) if isinstance(own, np.ndarray) else source_of(own, job)
        self.labels, self._sizes, _ = Distinct(source, counts=True).find(job)
        lookup = Lookup(self.labels, own.dtype, "place")
        if isinstance(own, Node):
            self._codes = lookup.of(builders.numbered(own))
            return
        codes = np.empty(len(own), np.min_scalar_type(len(self.labels)))
        for start in range(0, len(own), _LABELS_AT_ONCE):
            codes[start : start + _LABELS_AT_ONCE] = lookup(own[start : start + _LABELS_AT_ONCE])
        self._codes = builders.constant(codes)

    def sum(self, *, skipna: bool = False) -> Any:
        """Each group's sum. With `skipna`, that of only NaN is 0."""
        return self._statistic("sum", skipna)

    def mean(self, *, skipna: bool = False) -> Any:
        """Each group's mean."""
        return self._statistic("mean", skipna)

    def var(self, *, ddof: float = 0, skipna: bool = False) -> Any:
        """Each group's variance, in two passes. It is NaN for a group of no more than `ddof` values."""
        return self._statistic("var", skipna, ddof)

    def std(self, *, ddof: float = 0, skipna: bool = False) -> Any:
        """The square root of `var`."""
        return self._statistic("std", skipna, ddof)

    def min(self, *, skipna: bool = False) -> Any:
        """Each group's least values."""
        return self._statistic("min", skipna)

    def max(self, *, skipna: bool = False) -> Any:
        """Each group's greatest values."""
        return self._statistic("max", skipna)

    def count(self, *, skipna: bool = False) -> Any:
        """Each group's number of rows, in every column. With `skipna`, of values that are not NaN."""
        return self._statistic("count", skipna)

    def __repr__(self) -> str:
        return f"<arraystore groups: {len(self.labels):,} of {self._sizes.sum():,} rows>"

    def _statistic(self, name: str, skipna: bool, ddof: float = 0) -> Any:
        table, codes, options = self._table, self._codes, (name, bool(skipna), float(ddof))
        found = shared((Grouped, table, codes, options), lambda: Grouped(table, codes, self._sizes, *options))
        if table.sparse:
            check_dense(shape_of(found), found.dtype, f"the {name} by group", "select some columns first")
        return self._deliver(found)
