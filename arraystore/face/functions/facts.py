"""Facts about an array."""

import numpy as np

from arraystore.face.functions.table import Table, numpys_own

FUNCTIONS: Table = numpys_own(
    np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type, np.shape, np.size
)
