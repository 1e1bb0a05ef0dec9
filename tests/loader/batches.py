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
