import threading

import numpy as np

MODES = [
    {},
    {"shuffle": True},
    {"shuffle": "block", "block_rows": 1},
    {"shuffle": True, "echo": 3, "drop_last": True},
    {"shuffle": "block", "block_rows": 2, "echo": 2, "rank": 2, "world_size": 3},
    {"weights": np.arange(1001), "rank": 1, "world_size": 2, "uneven": "exact"},
    {"indices": np.arange(1001)[::-3], "echo": 2},
]


def joined(batches):
    return [row for batch in batches for row in batch.tolist()]


def listed(batches):
    return [batch.tolist() for batch in batches]


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("arraystore-loader")]


def twin_permutation(seed, epoch, n):
    """The order of a shuffled epoch, worked out in plain Python."""
    a, b, c, d = np.random.SeedSequence(seed, spawn_key=(epoch,)).generate_state(4, np.uint64).tolist()
    word, order, left = 2**64, list(range(n)), n
    while left > 1:
        five = b * 5 % word
        pick, low = divmod((five << 7 | five >> 57) * 9 % word * left, word)
        a, b, c, d = a ^ d ^ b, b ^ c ^ a, c ^ a ^ (b << 17) % word, d ^ b
        d = (d << 45 | d >> 19) % word
        if low >= word % left:
            left -= 1
            order[left], order[pick] = order[pick], order[left]
    return order
