"""The NumPy functions that take stored arrays and expressions without loading them.

An entry of `FUNCTIONS` takes the arguments of NumPy's function. If it returns NotImplemented, NumPy's own code runs.
"""

from arraystore.face.functions import comparisons, elementwise, joins, picks, products, reductions, shapes
from arraystore.face.functions.table import Table

FUNCTIONS: Table = {
    **comparisons.FUNCTIONS,
    **elementwise.FUNCTIONS,
    **joins.FUNCTIONS,
    **picks.FUNCTIONS,
    **products.FUNCTIONS,
    **reductions.FUNCTIONS,
    **shapes.FUNCTIONS,
}
