"""The `isa` fixture runs a test on each instruction set that this processor has."""

import _arraystore_kernels as kernels
import pytest

ISAS = ["portable", "avx2", "avx512"][: kernels.best_isa() + 1]


@pytest.fixture(params=ISAS)
def isa(request):
    kernels.use_isa(ISAS.index(request.param))
    yield request.param
    kernels.use_isa(kernels.best_isa())
