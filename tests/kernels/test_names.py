"""The linker silently merges what templates make of two types with one name."""

import re
from collections import defaultdict

from tests.paths import ROOT


def test_no_two_types_share_a_name():
    names = defaultdict(set)
    for path in (ROOT / "kernels").rglob("*.[ch]pp"):
        spaces = []
        for line in path.read_text().splitlines():
            if opened := re.match(r"namespace ?([\w:]*) ?\{", line):
                spaces.append(opened[1] or str(path))
            elif re.match(r"\}\s*// namespace", line):
                spaces.pop()
            elif defined := re.match(r"(?:struct|class|enum class) (\w+)\b(?!<)[^;]*\{", line):
                names[(*spaces, defined[1])].add(path.name)
    assert len(names) > 50
    assert [name for name, files in names.items() if len(files) > 1] == []
