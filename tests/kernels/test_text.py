"""The kernel that checks a block of text before SciPy parses it."""

import random
import re

import _arraystore_kernels as kernels


def test_the_quick_look_passes_only_whole_numbers():
    rng = random.Random(0)
    pieces = ["1", "23", "4" * 30, " ", " ", "\t", "\n", "\n1 2 ", "-", "+", ".", "e", ","]
    number = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
    for _ in range(5000):
        text = " " * rng.randrange(64) + "1 2 3" + "".join(rng.choices(pieces, k=rng.randrange(7))) + "\n"
        fields, rows = text.split(), filter(None, map(str.split, text.splitlines()))
        if any(re.match(r"[-+]?\.?(e|$)", field) for field in fields):
            continue  # SciPy itself refuses a field that does not open with a number
        plain = all(re.fullmatch(number, field) for field in fields)
        plain = plain and all(len(row) > 1 and (row[0] + row[1]).isdigit() for row in rows)
        assert kernels.count_plain_fields(text.encode(), True, True) == (len(fields) if plain else -1), text
