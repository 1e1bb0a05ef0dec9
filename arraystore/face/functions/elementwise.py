"""Element-wise functions that are not ufuncs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from arraystore.face.expression import Expression, elementwise, node_of, refuse_out
from arraystore.face.functions.table import Operand, Table


def _where(*operands: Operand) -> Any:
    return elementwise(np.where, *operands) if len(operands) == 3 else NotImplemented


def _clip(*operands: Any, **options: object) -> Any:
    if len(operands) != 3 or options:
        return NotImplemented
    return Expression(node_of(operands[0])).clip(*operands[1:])


def _with_scalars(function: Callable[..., np.ndarray], *args: Any, **options: Any) -> Any:
    if not all(map(np.isscalar, [*args[1:], *options.values()])):
        return NotImplemented
    if function is np.nan_to_num and (args[1:] or "copy" in options):
        refuse_out(args[0])
    return elementwise(function, *args, **options)


FUNCTIONS: Table = {
    np.where: _where,
    np.clip: _clip,
    np.round: partial(_with_scalars, np.round),
    np.around: partial(_with_scalars, np.round),
    np.nan_to_num: partial(_with_scalars, np.nan_to_num),
}
