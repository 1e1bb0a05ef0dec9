"""Blocks of the entropy codec."""

import numpy as np

from .cursor import Cursor

FORMS = (
    "constant",
    "packed",
    "huffman",
    "planes",
    "delta",
    "common",
    "repeat",
    "follow",
    "decimal",
    "single",
)
MASKS = ("bits", "ones", "zeros", "edges")


class Block(Cursor):
    def __init__(self, data):
        super().__init__(data)
        self.forms = set()  # of the columns and masks read so far
        self.columns = []  # the fields of this section so far

    def decode(self):
        sections = []
        while self.left:
            groups, lanes, count = self.number(), self.number(), self.number()
            self.columns = []
            for log in self.packed(count, 2).tolist():
                self.columns.append(self.column(groups * lanes, np.dtype(f"<u{1 << log}")))
            sections.append(
                np.hstack([each.reshape(groups, lanes).view("u1") for each in self.columns]).tobytes()
            )
        return b"".join(sections)

    def number(self):
        [low] = self.fields("B")
        return low if low < 128 else low - 128 + 128 * self.fields("H")[0]

    def packed(self, count, bits):
        digits = np.unpackbits(self.array("u1", -(-count * bits // 8)), count=count * bits, bitorder="little")
        return (digits.reshape(count, bits) @ (1 << np.arange(bits))).astype("u1")

    def column(self, count, dtype=np.dtype("u1")):  # noqa: B008
        if not count:
            return np.empty(0, dtype)
        form, parameter = divmod(self.fields("B")[0], 16)
        self.forms.add(name := FORMS[form])
        bias = np.frombuffer(b"\x80" * dtype.itemsize, dtype)
        if name == "constant":
            return self.array(dtype, 1).repeat(count)
        if name == "packed":
            return (
                self.array("u1", count)
                if parameter == 8
                else self.array("u1", 1) + self.packed(count, parameter)
            )
        if name == "huffman":
            base, last = self.fields("BB")
            symbols = self.symbols(codes_of(self.column(last + 1).tolist()), count)
            return (base + (symbols << parameter) + self.packed(count, parameter)).astype("u1")
        if name == "planes":
            return (
                np.column_stack([self.column(count) for _ in range(dtype.itemsize)]).view(dtype)[:, 0].copy()
            )
        if name == "delta":
            return self.array(dtype, 1) + np.cumsum(self.column(count, dtype) - bias, dtype=dtype)
        if name in ("decimal", "single"):
            values = (self.column(count, dtype) - bias).view("<i8") / float(10**parameter)
            values = values.astype("<f4").astype("<f8") if name == "single" else values
            return values.view(dtype) + self.column(count, dtype) - bias
        return self.guessed(name, count, dtype)

    def guessed(self, name, count, dtype):
        values = self.array(dtype, 1).repeat(count) if name == "common" else np.zeros(count, dtype)
        back = self.number() if name == "follow" else None
        mask = self.mask(count)
        values[mask] = self.column(int(mask.sum()), dtype)
        if name == "repeat":
            assert mask[0]
            return values[mask][np.cumsum(mask) - 1]
        if name == "follow":
            found, seen = [0, *values.tolist()], {}
            keys = self.columns[-back].tolist() if back else found
            for i, missed in enumerate(mask.tolist()):
                slot = keys[i] * 0x9E3779B97F4A7C15 % 2**64 >> 52
                seen[slot] = found[i + 1] = found[i + 1] if missed else seen.get(slot, 0)
            return np.array(found[1:], dtype)
        return values

    def mask(self, count):
        self.forms.add(name := MASKS[self.fields("B")[0]])
        if name == "bits":
            return self.packed(count, 1) > 0
        listed = np.zeros(count, bool)
        listed[np.cumsum(self.column(self.number(), np.dtype("<u2")).astype(int) + 1) - 1] = True
        return {"ones": listed, "zeros": ~listed, "edges": np.logical_xor.accumulate(listed)}[name]

    def symbols(self, codes, count):
        """`codes` are what is left of the codes under a branch, in order, each with its symbol."""
        if len({len(code) for code, _ in codes}) == 1:
            return np.array([symbol for _, symbol in codes])[self.packed(count, len(codes[0][0]))]
        bits, found = self.packed(count, 1), np.empty(count, int)
        for bit in 0, 1:
            below = [(code[1:], symbol) for code, symbol in codes if code[0] == str(bit)]
            found[bits == bit] = self.symbols(below, int((bits == bit).sum()))
        return found


def codes_of(lengths):
    codes, code, before = [], 0, 0
    for length, symbol in sorted((length, symbol) for symbol, length in enumerate(lengths) if length):
        code <<= length - before
        codes.append((format(code, f"0{length}b"), symbol))
        code, before = code + 1, length
    assert code == 1 << before, "the code is not complete"
    return codes
