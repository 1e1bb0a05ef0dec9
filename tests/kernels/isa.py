"""The `isa` fixture runs a test on each instruction set that this processor has."""

import _arraystore_kernels as kernels
import pytest


@pytest.fixture(params=["portable", "avx2", "avx512"][: kernels.best_isa() + 1])
def isa(request):
    kernels.use_isa(request.param_index)
    yield request.param
    kernels.use_isa(kernels.best_isa())
