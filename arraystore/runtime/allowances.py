"""How the memory budget is divided, for the code that runs below any job.

An allowance is a fraction of the budget, up to the size past which more memory buys no speed. Calling one gives
its bytes under the present budget. It only sizes a step: what is held for long must also be reserved.
The fractions add up to more than one, since few are in use at once and the pool shrinks by what is reserved.
"""

import sys
from dataclasses import dataclass

from arraystore.runtime import budget

_MB = 1 << 20


@dataclass(frozen=True, slots=True)
class Allowance:
    parts: int  # the allowance is one of this many equal parts of the budget
    most: int = sys.maxsize

    def __call__(self) -> int:
        return min(budget.memory_limit() // self.parts, self.most)

    def count(self, each: int, least: int = 1) -> int:
        """How many things of `each` bytes fit, but no fewer than `least`."""
        return max(self() // each, least)


# Reading
PAGES = Allowance(16, 1 * _MB)  # held for one kernel call; they stay in the processor's cache until used
REMOTE_PAGES = Allowance(16, 4 * _MB)  # the same from a bucket, where each request is slow
PAGES_IN_FLIGHT = Allowance(8)  # the batches of pages that all the threads of one read hold at once
FETCHED_AHEAD = Allowance(8, 128 * _MB)  # from buckets, by the whole process
GATHER = Allowance(8, 64 * _MB)  # the indices that a gather sorts at a time, and the rows that they bring
DECODED_BANDS = Allowance(8)  # the rows that a pass of an expression keeps decoded, for each thread
KEPT_PANEL = Allowance(64)  # a small sparse operand that is kept for the next product, beside the index nodes
PATCHES = Allowance(20)  # the patched rows that are kept resolved for one kind of read, also beside those
PLANS = Allowance(64, 32 * _MB)  # that a snapshot keeps for later scans

# Writing
TILE = Allowance(12, 4 * _MB)  # a new array's default tile; writing holds a few at once
MERGED_TILE = Allowance(8)  # a merge writes a larger tile, made under another budget, as several bands
SPARSE_TILE = Allowance(24)  # the entries of one sparse tile
WRITE_BUFFER = Allowance(6, 192 * _MB)  # a transaction's updates
SPILL = Allowance(6, 4 * _MB)  # the pages that a layout decodes and merges when that buffer is emptied
COPIED_CELLS = Allowance(32, 8 * _MB)  # the scattered cells that a copy writes at a time
QUADTREE_EDIT = Allowance(4, 96 * _MB)  # the tiles that an edit to an AT Matrix holds
UPLOADS = Allowance(8, 256 * _MB)  # the segments that wait to be sent to a bucket
KNOWN_TEXTS = Allowance(4, 512 * _MB)  # the texts that a write remembers, so as to store each once
SHARED_BLOCKS = Allowance(8)  # a copy's record of where it put the blocks that have two parents
RECEIPTS = Allowance(3)  # an update's record of the blocks that a backup has

# Steps of any long work
SMALL_BATCH = Allowance(64, 8 * _MB)  # values that are converted several times over on their way
BATCH = Allowance(16, 8 * _MB)  # values, keys or blocks that are passed along as they are
BLOCK = Allowance(16, 16 * _MB)  # a region that is moved from one tiling to another
DASK_BATCH = Allowance(16, 256 * _MB)  # of a Dask array, computed at a time where this process writes it
BAND = Allowance(8, 32 * _MB)  # several rows of tiles that are copied together
WORKSPACE = Allowance(4, 64 * _MB)  # the window of a merge, or of an edit to an index
SOLVER_VECTORS = Allowance(8)  # a solver's factors or residuals, beyond which they go to a temporary file
SORT = Allowance(4, 2048 * _MB)  # one run of an external sort

# Limits past which work takes another way, or is refused
UNSPLIT = Allowance(4)  # an input that is held whole where splitting it would mean reading it again
INDIVISIBLE = Allowance(1)  # a result, or a stored tile, that cannot be split at all
