"""A store in a bucket of SeaweedFS on loopback, beside zarr on obstore. Needs `weed` on the PATH."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import arraystore
from tools.bench import seaweed
from tools.bench.measure import log, median_of, require_equal, timed
from tools.bench.relay import Relay
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("zarr",)
WORKS = ("open", "scan", "distant")

ROWS, COLUMNS, SLABS = 40_000, 1_000, 4
CHUNK_ROWS = 500  # as many as our tiles have
OPEN_TARGET = 4
FORMS: dict[str, Any] = {"default": "auto", "uncompressed": None}  # zarr's compressors
DELAY = 0.02  # seconds before each request, as from a machine in the bucket's region

Row = list[str]


def _zarr_store(location: arraystore.S3, form: str) -> Any:
    from obstore.store import S3Store
    from zarr.storage import ObjectStore

    assert location.endpoint
    settings: dict[str, Any] = {
        "endpoint": location.endpoint,
        "access_key_id": seaweed.KEY,
        "secret_access_key": seaweed.SECRET,
    }
    return ObjectStore(S3Store(location.bucket, prefix=form, client_options={"allow_http": True}, **settings))


def _save_zarr(location: arraystore.S3, form: str, values: np.ndarray) -> None:
    import zarr

    chunks = CHUNK_ROWS, COLUMNS
    zarr.create_array(_zarr_store(location, form), data=values, chunks=chunks, compressors=FORMS[form])


def _slabs(x: Any) -> list[slice]:
    step = -(-x.shape[0] // (SLABS * CHUNK_ROWS)) * CHUNK_ROWS
    return [slice(start, start + step) for start in range(0, x.shape[0], step)]


def _scans(location: arraystore.S3, values: np.ndarray, peers: tuple[str, ...], where: str) -> list[Row]:
    def seconds(
        open_array: Callable[[], Any], work: Callable[[Any], Any], check: Callable[[Any], None]
    ) -> float:
        arraystore.clear_cache()
        elapsed, result = timed(lambda: work(open_array()))
        check(result)
        return elapsed

    def same_sum(result: np.ndarray) -> None:
        np.testing.assert_allclose(result, sums)

    def slab_sums(x: Any) -> Any:
        return sum(x[slab].sum(axis=0) for slab in _slabs(x))

    sums = values.sum(axis=0)
    works: list[tuple[str, Any, Any, Any]] = [
        ("Read it all", lambda x: x[:], lambda x: x[:], lambda got: require_equal(got, values, "the array")),
        (f"Read and sum {SLABS} slabs", slab_sums, slab_sums, same_sum),
        ("`sum(axis=0)`; zarr by slabs", lambda x: x.sum(axis=0), slab_sums, same_sum),
    ]
    rows = []
    for title, our_work, their_work, check in works:
        ours = median_of(partial(seconds, partial(arraystore.open, location), our_work, check), 3, 2)
        row = [f"{title}, {where}", format_seconds(ours), "", "", "", "1x", ""]
        if "zarr" in peers:
            import zarr

            openers = [partial(zarr.open_array, _zarr_store(location, form), mode="r") for form in FORMS]
            theirs = [median_of(partial(seconds, opener, their_work, check), 3, 2) for opener in openers]
            gains = ", ".join(f"{figure / ours:.1f}x" for figure in theirs)
            row[2:] = [*map(format_seconds, theirs), gains, "1x", verdict(ours <= min(theirs))]
        rows.append(row)
    return rows


def _open(relay: Relay, location: arraystore.S3, peers: tuple[str, ...]) -> Row:
    def requests(call: Callable[[], object]) -> int:
        before = relay.requests
        call()
        return relay.requests - before

    ours, theirs = requests(lambda: arraystore.open(location).shape), ""
    if "zarr" in peers:
        import zarr

        theirs = str(requests(lambda: zarr.open_array(_zarr_store(location, "default"), mode="r").shape))
    return [
        "Requests to open",
        str(ours),
        theirs,
        theirs,
        "",
        f"at most {OPEN_TARGET}",
        verdict(ours <= OPEN_TARGET),
    ]


def run(settings: Settings) -> Report:
    weed = shutil.which("weed")
    if weed is None:
        raise SystemExit("this suite needs SeaweedFS: put its program `weed` on the PATH")
    values = np.random.default_rng(0).random((max(int(ROWS * settings.scale), 1), COLUMNS))
    rows = []
    log("s3: starting SeaweedFS")
    with seaweed.running(weed, settings.folder) as bucket:
        location = replace(bucket, url=f"{bucket.url}/x.arr")
        arraystore.save(
            replace(bucket, url=f"{bucket.url}/first"), values[:2000]
        )  # the server's first put is slow
        saves = [format_seconds(timed(arraystore.save, location, values)[0]), "", ""]
        if "zarr" in settings.peers:
            saves[1:] = [format_seconds(timed(_save_zarr, location, form, values)[0]) for form in FORMS]
        rows.append(["Save, once", *saves, "", "", ""])
        with Relay(location, DELAY) as relay:
            for name in settings.works:
                log(f"s3: {name}")
                if name == "open":
                    rows.append(_open(relay, relay.location, settings.peers))
                elif name == "scan":
                    rows += _scans(location, values, settings.peers, "direct")
                else:
                    rows += _scans(relay.location, values, settings.peers, f"{DELAY * 1000:.0f} ms away")
    summary = (
        f"{len(values):,} x {COLUMNS:,} random float64 values in SeaweedFS, which shares the machine's cores. "
        f"zarr reads through obstore, in chunks of {CHUNK_ROWS} rows; the faster form sets the target. "
        "Each read opens the array "
        "anew, with an empty pool. The distant rows go through a relay that delays every request."
    )
    header = ["Work", "arraystore", "zarr, default", "zarr, uncompressed", "Better by", "Target", "Met"]
    return Report(summary, [Table("Targets", header, rows)], settings.peers)
