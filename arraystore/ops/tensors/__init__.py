"""Products of a stored tensor with vectors and matrices along its modes."""

from arraystore.ops.tensors.contractions import ttm, ttv
from arraystore.ops.tensors.khatri_rao import mttkrp

__all__ = ["mttkrp", "ttm", "ttv"]
