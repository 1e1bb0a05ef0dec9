"""A climate cube through xarray, beside xarray on Zarr."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np

import arraystore
from tools.bench.measure import files_under, median_of, preload, require_equal, timed
from tools.bench.report import Report, Table, format_seconds
from tools.bench.suites import Settings

PEERS = ()
WORKS = ("cube",)
_LATITUDES, _LONGITUDES, _DAYS = 361, 720, 480  # 500 MB of float32


def _cube(first: int, days: int) -> Any:
    """Temperatures to a hundredth of a degree: climate, season and noise."""
    import xarray as xr

    lat, lon = np.linspace(-90, 90, _LATITUDES), np.arange(_LONGITUDES) / 2
    climate = 250 + 50 * np.cos(np.radians(lat))[:, None] + 5 * np.sin(np.radians(3 * lon))
    values = np.empty((days, *climate.shape), "float32")
    for at, day in enumerate(range(first, first + days)):
        season = 10 * np.sin(day / 58.1) * np.sin(np.radians(lat))[:, None]
        values[at] = (climate + season + np.random.default_rng(day).normal(size=climate.shape)).round(2)
    times = np.datetime64("2020-01-01", "ns") + np.arange(first, first + days) * np.timedelta64(1, "D")
    variables = {"t2m": (("time", "lat", "lon"), values, {"units": "K"})}
    return xr.Dataset(variables, {"time": times, "lat": lat, "lon": lon})


def _seconds(work: Callable[[], object]) -> float:
    work()
    return median_of(lambda: timed(work)[0], 9, 10.0)


def run(settings: Settings) -> Report:
    import xarray as xr

    from arraystore.integrations.xarray.backend import Backend

    days = max(int(_DAYS * settings.scale), 40)
    cube, ours, theirs = _cube(0, days), settings.folder / "cube.arr", settings.folder / "cube.zarr"
    with arraystore.Store(ours, "a") as store:
        store.update(cube)
    warnings.filterwarnings("ignore", "Consolidated metadata")  # xarray's default, and the faster to open
    cube.to_zarr(theirs)
    preload(settings.folder)
    openers = [
        partial(xr.open_dataset, ours, engine=Backend),
        partial(xr.open_dataset, theirs, engine="zarr"),
    ]
    reads: dict[str, tuple[Callable[[Any], Any], Any]] = {
        "Open": (lambda ds: ds.time, None),
        "A map": (lambda ds: ds.t2m.isel(time=days // 2), None),
        "A point's series": (lambda ds: ds.t2m.sel(lat=48.1, lon=11.6, method="nearest"), None),
        "A month's mean": (lambda ds: ds.t2m.sel(time="2020-01").mean("time"), None),
        "Every month's mean, with Dask": (lambda ds: ds.t2m.resample(time="MS").mean(), {}),
    }

    def read(opener: Callable[..., Any], pick: Callable[[Any], Any], chunks: object) -> np.ndarray:
        with opener(chunks=chunks) as dataset:
            return pick(dataset).values

    times: dict[str, list[float]] = {}
    for name, (pick, chunks) in reads.items():
        works, expected = [partial(read, opener, pick, chunks) for opener in openers], pick(cube).values
        for work in works:
            if chunks is None:
                require_equal(work(), expected, name)
            else:  # the order of the sums follows the chunks
                np.testing.assert_allclose(work(), expected, rtol=1e-5)
        times[name] = list(map(_seconds, works))
    sizes = [sum(file.stat().st_size for file in files_under(path)) / 1e6 for path in (ours, theirs)]

    def appending(append: Callable[[Any], object]) -> float:
        later = (_cube(day, 1) for day in count(days))
        append(next(later))
        return float(np.mean([timed(append, next(later))[0] for _ in range(30)]))  # some also merge tiles

    times["Append a day, the mean of 30"] = [
        appending(lambda day: arraystore.Store(ours, "r+").append(day, dim="time")),
        appending(lambda day: day.to_zarr(theirs, append_dim="time")),
    ]
    for opener in openers:
        require_equal(opener().t2m[days:].values, _cube(days, 31).t2m.values, "the appended days")
    rows = [[name, *map(format_seconds, pair), f"{pair[1] / pair[0]:.2f}x"] for name, pair in times.items()]
    return Report(
        f"A float32 cube of shape {cube.t2m.shape}: {sizes[0]:.0f} MB here and {sizes[1]:.0f} MB in Zarr, both with "
        "default settings. The files are cached, and each work opens the Dataset anew. Only our appends are synced.",
        [Table("Through xarray", ["Work", "Ours", "Zarr", "Speed"], rows)],
        ["xarray", "zarr"],
    )
