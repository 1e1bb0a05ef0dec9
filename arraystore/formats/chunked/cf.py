"""Variables that are packed or masked by the CF conventions, as netCDF and xarray write them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from arraystore.formats.attributes import storable_attrs
from arraystore.formats.incoming import Member
from arraystore.model.selection import Region
from arraystore.read.retiler import Chunked
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError, UnsupportedError

FILL = "_FillValue"

_MARKS = (FILL, "missing_value")
_PACKING = ("scale_factor", "add_offset")
_UNSIGNED = "_Unsigned"

_LIMITS = ("valid_min", "valid_max", "valid_range")
_KEEP_CODES = "keep the codes with decode=False (--no-decode)"
_CELL_BYTES = 64  # the decoder's copies of a cell, and those of the check for rounding


def interpreted(member: Member, coding: Mapping[str, object], label: str, *, decode: bool) -> Member:
    """The member with the values that its codes stand for, or else with its codes and what decodes them.

    `coding` has the variable's attributes in `CODING`, in the types that the file gives them.
    """
    codes = member.data
    assert isinstance(codes, Chunked)
    # NaN marks itself, and JSON could not hold it.
    coding = {key: value for key, value in coding.items() if key not in _MARKS or not _is_nan(value)}
    if not decode or codes.dtype.kind not in "iufc":
        return replace(member, attrs={**member.attrs, **storable_attrs(coding, label)})
    if not coding:
        return member
    decoder = _Decoder.of(coding, codes.dtype, label)
    dtype = decoder.decoded(np.zeros(1, decoder.dtype)).dtype
    fill = None
    if codes.fill_value is not None:
        fill = decoder.decoded(np.array([codes.fill_value]).view(decoder.dtype))[0]

    def read(region: Region) -> np.ndarray:
        flat, out = codes.read(region).reshape(-1).view(decoder.dtype), np.empty(region.size, dtype)
        step = max(allowances.BLOCK() // _CELL_BYTES, 1)
        for start in range(0, region.size, step):
            out[start : start + step] = decoder.decoded(flat[start : start + step])
            decoder.check_exact(flat[start : start + step], dtype)
        return out.reshape(region.shape)

    return replace(
        member,
        data=replace(codes, dtype=dtype, read=read, fill_value=fill),
        raw_bytes=member.raw_bytes // codes.dtype.itemsize * dtype.itemsize,
        attrs=decoder.with_limits(member.attrs, codes.dtype),
        fill_value=fill,
    )


def fill_code(attrs: Mapping[str, object], dtype: np.dtype) -> np.generic | None:
    """The attribute `_FillValue` in the array's own dtype, which readers expect. None if it is no such number."""
    value = np.ravel(_numbers(attrs.get(FILL)))
    return next(iter(_as_codes(value, dtype)), None) if len(value) == 1 and dtype.kind in "iuf" else None


@dataclass(frozen=True)
class _Decoder:
    dtype: np.dtype  # of the codes, once `_Unsigned` is applied
    marks: np.ndarray  # the codes for a missing value
    attrs: Mapping[str, np.ndarray | np.number]  # for xarray
    label: str

    @staticmethod
    def of(coding: Mapping[str, object], stored: np.dtype, label: str) -> "_Decoder":
        given = {key: np.ravel(_numbers(value)) for key, value in coding.items() if key != _UNSIGNED}
        for key, value in given.items():
            if not len(value) or (key in _PACKING and not (len(value) == 1 and np.isfinite(value[0]))):
                raise InvalidError(
                    f"{label} has {key}={coding[key]!r}, which is not one number; {_KEEP_CODES}"
                )
        dtype, sign = stored, str(coding.get(_UNSIGNED)).lower()
        if stored.kind in "iu" and sign in ("true", "false"):
            dtype = np.dtype(f"{'u' if sign == 'true' else 'i'}{stored.itemsize}")
        found = [
            _as_codes(given[key], kind).view(dtype)
            for key in _MARKS
            if key in given
            for kind in {stored, dtype}
        ]
        marks = np.unique(np.concatenate(found)) if found else np.empty(0, dtype)
        # With an integer scale, xarray would compute in integers, which may overflow.
        attrs = {
            key: given[key][0] if given[key].dtype.kind == "f" else np.float64(given[key][0])
            for key in _PACKING
            if key in given
        }
        return _Decoder(dtype, marks, attrs | ({"missing_value": marks} if len(marks) else {}), label)

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        if not self.attrs:
            return codes
        try:
            import xarray  # slow to import, and most files do not need it
        except ModuleNotFoundError:
            raise UnsupportedError(
                f"decoding {self.label} needs the xarray package; run: pip install xarray, or {_KEEP_CODES}"
            ) from None
        # xarray warns when several codes mark a missing value.
        with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
            variables = xarray.Dataset({"codes": ("cell", codes, dict(self.attrs))})
            return xarray.decode_cf(variables, decode_times=False, decode_timedelta=False)["codes"].values

    def check_exact(self, codes: np.ndarray, dtype: np.dtype) -> None:
        if codes.dtype.kind not in "iu" or dtype.kind != "f" or codes.itemsize < dtype.itemsize:
            return
        codes = codes[~np.isin(codes, self.marks)]
        with np.errstate(invalid="ignore", over="ignore"):
            floats = codes.astype(dtype)
            # The largest integers round up to a float that casts back to no certain value.
            is_rounded = (floats.astype(codes.dtype) != codes) | (floats >= float(np.iinfo(codes.dtype).max))
        if is_rounded.any():
            raise InvalidError(
                f"{self.label} is packed or has a code for missing values, so it decodes to {dtype}, "
                f"which would round the integer {codes[is_rounded.argmax()]}; {_KEEP_CODES}"
            )

    def with_limits(self, attrs: Mapping[str, object], stored: np.dtype) -> dict[str, object]:
        """The attributes with the limits of valid codes decoded too, since netCDF masks what is outside them."""
        attrs = dict(attrs)
        unmasked = replace(self, attrs={key: self.attrs[key] for key in _PACKING if key in self.attrs})
        if self.dtype == stored and not unmasked.attrs:
            return attrs
        is_reversed = self.attrs.get("scale_factor", 1) < 0
        limits = {key: np.ravel(_numbers(attrs.get(key))) for key in _LIMITS}
        # Floats beside integer codes are in the decoded unit already.
        coded = [k for k, v in limits.items() if len(v) and (v.dtype.kind != "f" or stored.kind == "f")]
        for key in coded:
            del attrs[key]
        for key in coded:
            values = np.sort(unmasked.decoded(limits[key].astype(stored).view(self.dtype)))
            other = {"valid_min": "valid_max", "valid_max": "valid_min"}.get(key, key)
            if np.isfinite(values).all():
                attrs[other if is_reversed else key] = values.tolist() if len(values) > 1 else values.item()
        return attrs


def _numbers(value: object) -> np.ndarray:
    """The value as an array, which is empty unless it holds numbers."""
    try:
        array = np.asarray(value)
    except ValueError:
        return np.empty(0)
    return array if array.dtype.kind in "iufc" else np.empty(0)


def _is_nan(value: object) -> bool:
    is_time = isinstance(value, np.datetime64 | np.timedelta64)
    array = np.asarray(value) if is_time else _numbers(value)
    return bool(array.size and np.isnan(array).all())


def _as_codes(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Those that a cell of this dtype can hold. A float is rounded, as it was when the cells were written."""
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        whole = [int(v) for v in values.real.tolist() if info.min <= v <= info.max and v == int(v)]
        return np.array(whole, dtype)
    with np.errstate(over="ignore"):
        codes = (values if dtype.kind == "c" else values.real).astype(dtype)
    return codes[np.isfinite(codes) == np.isfinite(values)]
