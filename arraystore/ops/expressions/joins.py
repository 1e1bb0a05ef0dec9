"""What the source of a join knows: products that the rewrites take without making its rows."""

from dataclasses import dataclass

import numpy as np

from arraystore.engine.graph.aggregates import Held
from arraystore.engine.graph.nodes import Constant, Node
from arraystore.engine.plan import Plan
from arraystore.engine.sources.source import Source
from arraystore.engine.wholes import whole
from arraystore.ops.expressions import builders
from arraystore.ops.expressions.factorized import is_join
from arraystore.runtime.cluster import Cluster
from arraystore.runtime.job import Job


@dataclass(frozen=True)
class Join:
    """`held` has the results of the passes that the matrix itself needs."""

    node: Node
    held: Held
    cluster: Cluster | None

    @staticmethod
    def of(node: Node, x: Source) -> "Join | None":
        return Join(node, x.recipe.held, x.cluster) if x.recipe and is_join(node, builders.BUILDERS) else None

    def gram(self, dtype: np.dtype, job: Job) -> np.ndarray:
        return self._computed(builders.matmul(builders.transpose(self.node), self.node, dtype), job)

    def chain(self, v: np.ndarray, w: np.ndarray | None, dtype: np.dtype, job: Job) -> np.ndarray:
        inner = builders.matmul(self.node, Constant(v), dtype)
        if w is not None:
            inner = builders.apply(np.multiply, [inner, Constant(w if w.ndim == v.ndim else w[:, None])])
        return self._computed(builders.matmul(builders.transpose(self.node), inner, dtype), job)

    def _computed(self, node: Node, job: Job) -> np.ndarray:
        asked = whole(node)
        result: np.ndarray = Plan([asked], [asked], self.held).run(job._replace(cluster=self.cluster))[asked]
        return result
