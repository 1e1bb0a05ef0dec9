"""The names that an option accepts, from interface.txt, which test_interface.py keeps complete."""

import re

from tests.paths import ROOT

_INTERFACE = (ROOT / "tests" / "interface.txt").read_text()


def choices(option):
    found = re.findall(rf"^{option}: (.*)$", _INTERFACE, re.MULTILINE)
    assert found, option
    return found
