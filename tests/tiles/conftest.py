from tests.kernels.isa import isa  # noqa: F401
