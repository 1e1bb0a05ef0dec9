"""tests/internals.py is up to date, so a rename fails here at once and not in some slow test."""

from tests import internals


def test_every_place_exists():
    for name in internals.PLACES:
        internals.find(name)
