"""The record through which a dataset and its worker processes agree on a pass."""

from arraystore.integrations.torch.ledger import Ledger, Position


def test_a_late_worker_joins_its_own_pass():
    ledger = Ledger(None, Position(0, 3, 9))
    assert ledger.begin([7, 1], 0)[:3] == (0, 3, 9)
    ledger.seek(Position(5, 0, 9))
    assert ledger.begin([7, 2], 0)[:3] == (5, 0, 9)
    assert [ledger.begin([7, count], 1)[:3] for count in (1, 2, 3)] == [(0, 3, 9), (5, 0, 9), (6, 0, 9)]
