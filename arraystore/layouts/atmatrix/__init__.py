"""A matrix as dense and sparse tiles of varying size, cut by a quadtree over its density map.

Only the settings are imported here. The rest waits until such a matrix is used.
"""

from arraystore.layouts.atmatrix.settings import ATMatrix

__all__ = ["ATMatrix"]
