"""Writes the manual's list of NumPy functions, from the dispatch table."""

import re
from pathlib import Path

import numpy as np

from arraystore.face import functions

PAGE = Path(__file__).parents[1] / "docs" / "numpy.md"
_MODULES = {"": np, "linalg.": np.linalg, "lib.stride_tricks.": np.lib.stride_tricks}


def listing() -> str:
    """A row for each family, named by the first line of its module's docstring."""
    rows = ["| Family | Functions |", "|---|---|"]
    for family in vars(functions).values():
        if family.__class__ is np.__class__ and (table := getattr(family, "FUNCTIONS", None)):
            own = set(map(id, table))
            names = [
                f"`{prefix}{name}`"
                for prefix, module in _MODULES.items()
                for name, value in sorted(vars(module).items())
                if id(value) in own
            ]
            rows.append(f"| {str(family.__doc__).splitlines()[0].rstrip('.')} | {', '.join(names)} |")
    return "\n".join([*rows[:2], *sorted(rows[2:])])


def updated(page: str) -> str:
    return re.sub(r"(?s)(?<=<!-- begin functions -->\n).*?(?=<!-- end functions -->)", listing() + "\n", page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
