"""The statistics of `groupby`, from the rules of `ByGroup`."""

from collections.abc import Hashable, Sequence

import numpy as np

from arraystore.engine.fold import Lane, Steps
from arraystore.engine.graph.indices import Index, length
from arraystore.engine.graph.nodes import Node
from arraystore.engine.sources.source import Source
from arraystore.ops.dtypes import summing_dtype, widened
from arraystore.ops.groups import ByGroup, Rule
from arraystore.ops.order.keys import has_nan
from arraystore.ops.order.spool import OfSources
from arraystore.ops.reductions.named import reducer_of
from arraystore.ops.reductions.reducers import nan_of
from arraystore.runtime.job import Job

_FLOAT = np.dtype(np.float64)
_MISSING, _CELLS = Rule("missing", _FLOAT), Rule("cells", _FLOAT)


class Grouped(OfSources):
    """A statistic of the rows of `table` that share a code. `sizes` are the groups' numbers of rows, none 0."""

    def __init__(
        self, table: Node, codes: Node, sizes: np.ndarray, name: str, skipna: bool, ddof: float
    ) -> None:
        dtype = np.dtype(np.intp) if name == "count" else reducer_of(name, table.dtype).dtype
        super().__init__([table, codes], (len(sizes), *map(length, table.shape[1:])), dtype)
        self.label, self._name, self._ddof = f"{name} by group", name, ddof
        self._sizes = sizes.reshape(-1, *[1] * (table.ndim - 1))
        self._skipna = skipna and has_nan(table.dtype)

    def signature(self) -> Hashable:
        return self._name, self._skipna, self._ddof

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        return [(self.children[0], index), (self.children[1], index[:1])]

    def steps(self, sources: Sequence[Source], job: Job) -> Steps[object]:
        (x, codes), name, shape = sources, self._name, tuple(map(length, self.shape))
        is_extreme, is_spread = name in ("min", "max"), name in ("var", "std")
        if 0 in shape:
            return np.zeros(shape, self.dtype)
        first = name if is_extreme else "nansum" if self._skipna else "sum"
        rules = [] if name == "count" else [Rule(first, self._wide)]
        if has_nan(x.dtype) and (not self._skipna if is_extreme else self._skipna and name != "sum"):
            rules.append(_MISSING)
        if x.sparse and (is_extreme or is_spread):
            rules.append(_CELLS)
        results = (yield Lane(x, ByGroup(x, codes, shape, rules), 0, 1 + is_spread)) if rules else []
        found = {rule.name: result for rule, result in zip(rules, results, strict=True)}
        missing, zeros = found.get("missing", 0), self._sizes - found.get("cells", self._sizes)
        count = self._sizes - missing
        if name == "count":
            return np.broadcast_to(count, shape).astype(self.dtype)
        value = results[0]
        if is_extreme:
            if x.sparse:
                (np.fmin if name == "min" else np.fmax)(value, np.zeros_like(value), value, where=zeros > 0)
            return np.where(missing, nan_of(value.dtype), value) if "missing" in found else value
        if name != "sum":
            value /= count
        if not is_spread:
            return value
        # A second pass takes the distances from the mean, which keeps the digits of values that are far from zero.
        (squares,) = yield Lane(x, ByGroup(x, codes, shape, [Rule("squares", _FLOAT, value)]), 1, 2)
        squares += np.where(zeros > 0, zeros * abs(value) ** 2, 0)
        variance = np.where((count > self._ddof) & (value == value), squares / (count - self._ddof), np.nan)
        return np.sqrt(variance) if name == "std" else variance

    @property
    def _wide(self) -> np.dtype:
        """In which the rows are combined."""
        own = self.children[0].dtype
        if own.kind in "mM":
            return own
        if own.kind in "biu" and self._name in ("min", "max"):
            return own if own == np.uint64 else np.dtype(np.int64)
        return summing_dtype(widened(own if self._name == "sum" or own.kind == "c" else _FLOAT))
