"""What the entries of the table have in common."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from arraystore.face.expression import Arithmetic

Operand = Arithmetic | ArrayLike
Table = dict[Callable[..., Any], Callable[..., Any]]
