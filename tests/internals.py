"""The one way from a test of behaviour to the product's internals, so that a redesign changes only this file.

Prefer `configure`, `io_stats`, `stats`, an option or the files on disk. Come here to shrink a threshold so that
a small array takes a large one's path, to inject a fault, or to see what no public call shows.
"""

from contextlib import contextmanager
from pkgutil import resolve_name

import numpy as np

import arraystore

# Paths are below `arraystore`, and are imported on first use.
PLACES = {
    # Thresholds
    "band_bytes": "engine.sources.bands:_LEAST_BAND_BYTES",
    "held_factor_bytes": "ops.expressions.contractions:_HELD_BYTES",
    "block_bytes": "engine.sources.evaluated:_BLOCK_BYTES",
    "cluster_task_bytes": "engine.cluster:_TASK_BYTES",
    "csr_block_numbers": "ops.csr_blocks:BLOCK_NUMBERS",
    "gather_box_bytes": "engine.graph.gathers:_BOX_BYTES",
    "gather_few_indices": "ops.expressions.shapes:_FEW_INDICES",
    "group_piece_numbers": "ops.groups:_PIECE_NUMBERS",
    "mapped_block_bytes": "ops.row_maps:BLOCK_BYTES",
    "patches_allowance": "runtime.allowances:PATCHES",
    "piece_bytes": "read.pieces:PIECE_BYTES",
    "piece_entries": "read.pieces:PIECE_ENTRIES",
    "ranked_queries": "ops.top_rows:QUERIES",
    "ranked_scores": "ops.top_rows:SCORES",
    "row_block_bytes": "engine.sources.source:_BLOCK_BYTES",
    "running_segment_bytes": "ops.expressions.running:_SEGMENT_BYTES",
    "whole_row_bytes": "ops.products.chain:WHOLE_ROW_BYTES",
    "wide_band_bytes": "engine.graph.nodes:_WIDE_BAND_BYTES",
    "wide_block_bytes": "engine.sources.evaluated:_WIDE_BLOCK_BYTES",
    "wide_row_bytes": "engine.graph.nodes:WIDE_ROW_BYTES",
    "copy_shared_block_bytes": "storage.relocation:_SHARED_BLOCK_BYTES",
    "direct_read_bytes": "read.reader:_DIRECT_READ",
    "eager_broadcast_cells": "read.indexing.assigned:EAGER_CELLS",
    "few_sparse_cells": "write.sparse.assignment:_FEW_CELLS",
    "few_indices": "read.indexing.gathers:FEW_INDICES",
    "gather_allowance": "runtime.allowances:GATHER",
    "gather_scanned_indices": "read.indexing.gathers:_SCANNED",
    "history_check_bytes": "write.sessions.retention:_CHECK_BYTES",
    "least_segment_bytes": "storage.sink:_LEAST_SEGMENT_BYTES",
    "listed_write_cells": "write.transaction:_LISTED_CELLS",
    "loader_span_bytes": "loader.spans:_SPAN_BYTES",
    "plot_outlines": "cli.bins:MOST_OUTLINES",
    "recent_commits": "write.conflicts.premises:_RECENT",
    "s3_first_pause": "storage.s3.bucket:FIRST_PAUSE",
    "s3_retries": "storage.s3.bucket:RETRIES",
    "segment_bytes": "storage.sink:SEGMENT_BYTES",
    "small_box_cells": "layouts.fragments.edit:_SMALL_BOX",
    "small_write_bytes": "storage.sink:_SMALL_WRITE",
    "transaction_wait_seconds": "write.sessions.session:_BRIEFLY",
    "unsplit_allowance": "runtime.allowances:UNSPLIT",
    "vacuum_grace": "storage.cleanup.floor:GRACE",
    # Steps to watch, or to make fail
    "append_to_segment": "storage.sink:Sink._append",
    "commit": "write.commit:commit",
    "container_cores": "runtime.limits:_container_cores",
    "cores": "runtime.limits:_cores",
    "create_repository": "write.sessions.session:create_repository",
    "elementwise_function": "engine.sources.row_functions:Function.__call__",
    "exchange_paths": "formats.exporter:_exchange",
    "general_read": "read.indexing.answers:read",
    "is_local_disk": "storage.disk.mounts:is_local",
    "hidden_entries": "read.sparse.shares:_hidden",
    "is_local_folder": "formats.work_folder:is_local",
    "loader_clock": "loader.passes:perf_counter",
    "loader_rows": "engine.sources.stored:Stored.rows",
    "loader_prefetched": "loader.spans:prefetched",
    "loader_in_background": "loader.spans:in_background",
    "product_of_decoded": "ops.products.contraction:Contraction.add",
    "reduction_windows": "ops.reductions.fold:Reduce.in_windows",
    "rename": "storage.disk.local:LocalFiles.rename",
    "rows_from_entries": "read.sparse.rows:_from_entries",
    "s3_library": "storage.s3.runtime:_process.library",
    "sort_run_to_disk": "read.external_sort:_Runs.add",
    "start_segment": "storage.sink:Sink._start_segment",
    "sync_folder": "storage.disk.local:LocalFiles.sync_folder",
    "torch_group": "integrations.torch.division:_group",
    "writers_turn": "storage.history.repository:Repository.turn",
    # Parts to call or to read
    "Allowance": "runtime.allowances:Allowance",
    "LocalFiles": "storage.disk.local:LocalFiles",
    "budget_state": "runtime.budget:state",
    "convert": "formats.conversion:convert",
    "default_memory": "runtime.limits:default_memory",
    "dense_encodings": "tiles.registry:DENSE",
    "disk_failure": "storage.disk.files:failure",
    "elementwise": "face.expression:elementwise",
    "encoding_goals": "tiles.goals:GOALS",
    "files_at": "storage.disk.local:files_at",
    "formats": "formats.registry:FORMATS",
    "memory_limit": "runtime.budget:memory_limit",
    "numpy_functions": "face.functions:FUNCTIONS",
    "open_repository": "storage.history.access:open_repository",
    "parse_stored_dtype": "model.dtypes:parse_dtype",
    "pool": "storage.caches:pool",
    "predict": "engine.explanation:predict",
    "Statistics": "tiles.statistics:Statistics",
    "removed_tags": "storage.history.tags:list_retired",
    "reserve": "runtime.budget:reserve",
    "segment_name": "storage.refs:segment_name",
    "shares": "read.sparse.shares:shares",
    "thread_limit": "runtime.budget:thread_limit",
    "vacuum_by_floor": "storage.cleanup.floor:vacuum_by_floor",
    "walk": "storage.walk:walk",
}


def _locate(name):
    module, _, path = PLACES[name].partition(":")
    owner, _, attribute = path.rpartition(".")
    return resolve_name(f"arraystore.{module}:{owner}"), attribute


def find(name):
    return getattr(*_locate(name))


def replace(monkeypatch, **values):
    """Give each place a value for as long as `monkeypatch` lasts."""
    for name, value in values.items():
        monkeypatch.setattr(*_locate(name), value)


def files_at(place):
    """A store's files, on disk or in a bucket, with `names`, `sizes`, `read`, `note` (to write) and `remove`."""
    return find("files_at")(place)


def blocks(path):
    """(file, offset, length, has children) of each block of the newest version."""
    repo, name = find("open_repository")(path), find("segment_name")
    refs = np.concatenate(list(find("walk")(repo.files, repo.newest().version.roots.values())))
    fields = refs[["base", "nonce", "offset", "length", "children"]].tolist()
    return sorted((name(base, nonce), at, size, bool(n)) for base, nonce, at, size, n in fields)


def write_record_offset(x):
    """Where, in its segment, the record of what the handle's version wrote begins."""
    return int(np.frombuffer(x._session.head.version.roots[f"wrote/{x.name}"], "<u8")[2])


def unrecorded(x):
    """The array as its transaction sees it. Reads of this do not count among the transaction's."""
    return x._session.snapshot(x.name)


def layout_settings(x):
    return x._schema.layout


def entries_by_piece(x):
    """The entries that each piece of a scan of a sparse array holds, with `coords` and `values`."""
    return [share.cells(None) for share in find("shares")(x._view())]


def worker_batches(loader, epoch, start, step):
    """Every `step`-th batch of an epoch, as one of PyTorch's workers takes them."""
    return loader._batches(epoch, start, step)


def ledger_file(dataset):
    """The file through which an `IterableDataset` and its workers share their position."""
    return dataset._ledger._path


def limits():
    """The memory and the threads that this process may use."""
    return find("memory_limit")(), find("thread_limit")()


def reserved():
    """The bytes of the budget that operations hold now."""
    return find("budget_state").reserved


def budget_is_idle():
    state = find("budget_state")
    return (state.reserved, state.operations) == (0, 0) and not state.lock._is_owned()


def force_budget(monkeypatch, memory, threads):
    """A budget that nothing has used yet, which may be smaller than `configure` allows."""
    replace(monkeypatch, budget_state=type(find("budget_state"))(memory, threads))


@contextmanager
def restored_settings():
    state, (memory, threads) = find("budget_state"), limits()
    given = state.given_memory, state.given_threads
    yield
    arraystore.configure(memory=memory, threads=threads)
    state.given_memory, state.given_threads = given  # forked children work out defaults anew
