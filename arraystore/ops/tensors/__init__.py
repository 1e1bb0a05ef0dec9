"""Products of a stored tensor with vectors and matrices along its modes."""

from arraystore.ops.tensors.contracting import ttm, ttv
from arraystore.ops.tensors.khatri_rao import mttkrp

__all__ = ["mttkrp", "ttm", "ttv"]
