"""Which cases of each test a run takes. The test's name is the seed, so every run takes the same."""

import zlib
from itertools import combinations
from random import Random


def chosen(items, thorough, quick):
    tests = {}
    for item in items:
        if thorough or not _is_heavy(item):
            tests.setdefault((item.path, item.originalname), []).append(item)
    kept = set()
    for (_, name), cases in tests.items():
        if quick:
            fast = [case for case in cases if not case.get_closest_marker("slow")]
            cases = fast and [fast[zlib.crc32(name.encode()) % len(fast)]]
        elif not thorough and len(cases) > 1 and (marker := cases[0].get_closest_marker("sampled")):
            shuffled = Random(name).sample(cases, len(cases))
            cases = _covering(sorted(shuffled, key=lambda case: _layout(case) != "fragments"), *marker.args)
        kept.update(cases)
    return kept


def _layout(case):
    return case.callspec.params.get("layout") or case.callspec.params.get("matrix_layout")


def _is_heavy(item):
    if not (marker := item.get_closest_marker("heavy")):
        return False
    given = item.callspec.params
    return _layout(item) in marker.args or any(given[name] in each for name, each in marker.kwargs.items())


def _choices(case):
    """What each `parametrize` and each parametrized fixture gave the case. Values may be arrays, so go by identity."""
    values, groups = dict(case.callspec.params), []
    for marker in case.iter_markers("parametrize"):
        names = (
            marker.args[0].replace(",", " ").split() if isinstance(marker.args[0], str) else marker.args[0]
        )
        groups.append(tuple((name, id(values.pop(name))) for name in names))
    return groups + [(name, id(value)) for name, value in values.items()]


def _covering(cases, n=1):
    """Few of the cases, among which every combination of `n` choices occurs. Of equals, it takes the first."""
    brings = {case: set(combinations(_choices(case), n)) for case in cases}
    missing, taken = set().union(*brings.values()), []
    assert missing, f"{cases[0].nodeid} has fewer than {n} parameters"
    while missing:
        taken.append(max(cases, key=lambda case: len(brings[case] & missing)))
        missing -= brings[taken[-1]]
    return taken
