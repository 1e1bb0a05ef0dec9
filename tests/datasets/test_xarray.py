"""Datasets in and out of a store. xarray's own objects, `concat` and files are the oracle."""

import pickle
import shutil
import threading
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from xarray.testing import assert_identical

import arraystore
from arraystore import ConflictError, InvalidError, Store, UnsupportedError, export_file, import_file

_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
ENGINE = EntryPoint("", _PROJECT["entry-points"]["xarray.backends"]["arraystore"], "").load()


def opened(path, **options):
    return xr.open_dataset(path, engine=ENGINE, **options)


def stored(path, dataset):
    store = Store(path, "a")
    store.update(dataset)
    return store


def weather(start=0, days=4, calendar="standard"):
    rng = np.random.default_rng(start)
    times = xr.date_range("2020-02-26", periods=start + days, calendar=calendar)[start:]
    return xr.Dataset(
        {
            "t": (("time", "lat", "lon"), rng.normal(size=(days, 3, 2)).astype("f4"), {"units": "K"}),
            "rain": (("site", "time"), rng.integers(9, size=(2, days))),
            "sky": ("time", ["é" * (start + 1)] * days),
            "land": (("lat", "lon"), np.eye(3, 2, dtype=bool)),
        },
        {
            "time": times,
            "lat": ("lat", np.float32([0.1, 1, 2]), {"units": "deg"}),
            "site": ["a", "bc"],
            "z": 2.0,
        },
        {"title": "weather"},
    )


def everything():
    attrs = {
        "f4": np.float32(0.1), "range": np.int16([1, 2]), "nan": np.nan, "day": np.datetime64("2020-01-01"),
        "raw": b"\xff", "pair": (1, "a"), "none": None, "tree": {"a": [np.uint8(1)], 2: 1j}, "flag": True,
        "columns": ["p", "q"], "_FillValue": 1, "units": "days since 2000-01-01",
    }  # fmt: skip
    dataset = weather().assign_coords(
        height=(("lon", "lat"), np.ones((2, 3)), attrs),
        lead=("lead", np.array([1, "NaT"], "m8[h]").astype("m8[s]"), attrs),
        lonely=[5, 6, 7],
        model="ünï",
        issued=np.datetime64("2020-01-01T06", "ns"),
        epoch=xr.date_range("0001-01-01", periods=2, freq="4000YS", calendar="360_day"),
        code=("site", np.array([b"\xfe", b"ab"])),
    )
    dataset["codes"] = ("lead", "site"), np.array([[1, 2], [3, 4]], ">i2"), attrs
    dataset["words"] = ("epoch", "site"), np.array([["a", None], ["", "b"]], object)
    dataset["long"] = "site", np.array(["x", "yy"], "T")
    dataset["dates"] = (
        "site",
        xr.date_range("1850-01-01 00:00:00.000001", periods=2, calendar="noleap").values,
    )
    dataset["nothing"] = ("none", "site"), np.zeros((0, 2), "c8")
    return dataset.assign_attrs(attrs)


def assert_same(found, expected):
    assert_identical(found, expected)
    assert list(found.variables) == list(expected.variables)
    for one, other in zip(
        [found, *found.variables.values()], [expected, *expected.variables.values()], strict=True
    ):
        assert {k: repr(v) for k, v in one.attrs.items()} == {k: repr(v) for k, v in other.attrs.items()}
        assert one is found or one.dtype.name == other.dtype.name


@pytest.mark.parametrize("way", ["memory", "dask", "lazy"])
def test_a_dataset_comes_back_identical(fast_path, way):
    expected = given = everything()
    if way != "memory":
        given = expected.chunk(1) if way == "dask" else stored(fast_path.with_name("b"), expected).to_xarray()
    store = stored(fast_path, given)
    assert [each.operation for each in store.history()][1:] == ["update"]
    assert_same(opened(fast_path), expected)
    assert_same(store.to_xarray(), expected)
    assert_same(pickle.loads(pickle.dumps(opened(fast_path, chunks={"time": 3}))).compute(), expected)
    assert_identical(opened(fast_path, drop_variables=["t", "site"]), expected.drop_vars(["t", "site"]))


def test_indexes_come_back(fast_path):
    expected = weather().stack(cell=("lat", "lon")).assign_coords(id=("site", [7, 8])).set_xindex("id")
    expected = expected.drop_indexes("time")
    assert_same(stored(fast_path, expected).to_xarray(), expected)


def test_dims_and_labels_are_what_xarray_sees_and_the_reverse(fast_path):
    t = stored(fast_path, expected := weather())["t"]
    assert t.dims == ("time", "lat", "lon") and t.labels["lon"] is None and t.attrs["units"] == "K"
    assert_array_equal(t.labels["time"], expected.time.values, strict=True)
    store = Store(fast_path.with_name("own"), "a")
    x = store.save("x", np.eye(2), dims=("row", None), labels=[[10, 20], ["a", "b"]], attrs={"k": 1})
    x.append([5, 6], labels=30)
    store.save("sparse", np.eye(3), sparse=True, dims=("row", "other"))
    variables = {"x": (("row", "x_dim_1"), x[...], {"k": 1}), "sparse": (("row", "other"), np.eye(3))}
    assert_identical(store.to_xarray(), xr.Dataset(variables, {"row": [10, 20, 30], "x_dim_1": ["a", "b"]}))
    store.save("y", [1, 2, 3], dims="row", labels=[[10, 20, 31]])
    with pytest.raises(InvalidError, match=r"'x' and 'y' have different labels along 'row'.*drop_variables"):
        store.to_xarray()
    assert "y" not in store.to_xarray(drop_variables="y")


def test_later_changes_to_attributes_show(fast_path):
    store = stored(fast_path, xr.Dataset({"a": ((), 1, {"p": np.int8(1), "q": np.int8(2), "r": np.int8(3)})}))
    store["a"].attrs["p"] = "new"
    del store["a"].attrs["q"]
    assert store.to_xarray().a.attrs == {"p": "new", "r": 3}


def test_selections_read_only_what_they_need(fast_path):
    store = Store(fast_path, "a")
    store.create("vast", (10**6, 10**6), "f4", dims=("y", "x"))[5:7, 8:10] = [[1, 2], [3, 4]]
    vast = opened(fast_path).vast
    assert_array_equal(vast[6:4:-1, [9, 8]], [[4, 3], [2, 1]])
    assert vast[3:5:-2, [9, 8]].values.shape == (0, 2) and vast[0, 0:0:-1].values.shape == (0,)
    points = xr.Variable("p", np.arange(2000) * 7 + 6)
    assert vast.isel(y=points, x=points + 2).sum() == 3 and vast[5, 9] == 2


def test_versions_are_kept_apart_and_released(fast_path):
    store = stored(fast_path, first := weather())
    store.tag("paper")
    before, held = opened(fast_path, chunks={}), opened(fast_path)
    store.update(first.assign(t=first.t + 1))
    assert_array_equal(opened(fast_path, chunks={}).t - before.t, (first.t + 1) - first.t)
    assert_identical(opened(fast_path, version="paper"), first)
    store.untag("paper")
    before.close()
    store.vacuum(keep=1)
    assert_identical(held.load(), first)
    held.close()
    store.vacuum(keep=1)
    assert len(store.history()) == 1


@pytest.mark.parametrize("chunks", [None, {}])
def test_an_update_made_from_the_store_loses_no_other_write(fast_path, chunks):
    store = stored(fast_path, weather())
    old = opened(fast_path, chunks=chunks)[["t"]]
    Store(fast_path, "r+")["t"][0] = 9
    with pytest.raises(ConflictError):
        store.update(old)
    store.update(opened(fast_path, chunks=chunks)[["t"]] * 2)
    assert (store["t"][0] == 18).all()


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda d: d.assign(kind=("site", pd.Categorical(["a", "b"]))), "'kind'.*category"),
        (lambda d: d.assign(mixed=("site", np.array(["a", 1], object))), "'mixed'.*int"),
        (lambda d: d.assign(a=((), 1, {"f": len})), "'a'.*attribute 'f'"),
        (lambda d: d.assign({5: 1}), "5 cannot name"),
        (lambda d: d[["t"]].isel(time=[0]), "'time' has length"),
        (lambda d: d[["t"]].assign_coords(lat=[7, 8, 9]), "different labels along 'lat'"),
        (lambda d: d.t.isel(time=0).rename("first"), "'time' names both an array and an axis"),
        (lambda d: d[["t"]].assign_coords(lat=d.lat.assign_attrs(units="rad")), "'lat'.*units='rad'"),
        (lambda d: weather(calendar="noleap")[["t"]], "'time'.*calendar is noleap"),
    ],
)
def test_what_cannot_be_stored_is_named_and_changes_nothing(fast_path, change, match):
    store = stored(fast_path, weather())
    with pytest.raises((InvalidError, UnsupportedError), match=match):
        store.update(change(weather()))
    assert_identical(opened(fast_path), weather())


@pytest.mark.parametrize("name", ["t", None])
def test_a_data_array_is_saved_with_its_coordinates(fast_path, name):
    expected = weather().t.rename(name)
    x = arraystore.save(fast_path, expected, tile=(2, 3, 2))
    assert (x.dims, x.tile, x.version) == (expected.dims, (2, 3, 2), 1)
    assert_array_equal(arraystore.open(fast_path).labels["lat"], expected.lat)
    assert_identical(xr.open_dataarray(fast_path, engine=ENGINE), expected)
    Store(fast_path, "r+").append(more := weather(4).t.rename(name), dim="time")
    assert_identical(xr.open_dataarray(fast_path, engine=ENGINE), xr.concat([expected, more], "time"))


def test_data_arrays_replace_and_stand_beside_each_other(fast_path):
    arraystore.save(fast_path, weather(calendar="noleap").t)
    arraystore.save(fast_path, expected := weather(2, 2, "noleap").t.drop_vars("z"), overwrite=True)
    with pytest.raises(InvalidError, match=r"'time'.*calendar is 360_day"):
        arraystore.save(fast_path, weather(calendar="360_day").t, name="other")
    Store(fast_path, "r+").update(expected := expected + 1)
    assert_identical(xr.open_dataarray(fast_path, engine=ENGINE), expected)


def joined(parts):
    return xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="override")


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_appends_match_by_name(fast_path, calendar):
    parts = [weather(start, days, calendar) for start, days in [(0, 2), (2, 3), (5, 1), (6, 0), (6, 2)]]
    store = Store(fast_path, "a")
    for part in (parts[0], parts[1].transpose()[["sky", "rain", "t"]], parts[2].isel(time=0), parts[3]):
        store.append(part, dim="time")
    version = store.version
    store.append(parts[4].chunk(1), dim="time")
    assert store.version == version + 1
    assert_same(opened(fast_path), joined(parts[:3] + parts[4:])[list(parts[0].variables)])


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda d: d.drop_vars("rain"), "lacks 'rain'"),
        (lambda d: d.assign(new=d.t), "'new'.*no such array"),
        (lambda d: d[["t", "rain", "sky"]].isel(lat=[2, 1, 0]), "labels along 'lat' differ"),
        (lambda d: d[["t", "rain", "sky"]].isel(lon=[0]), "length 1 along 'lon'"),
        (lambda d: d.assign(land=~d.land), "'land'.*differs"),
        (lambda d: d.assign(rain=d.rain + 0.5), "'rain'.*would change"),
        (lambda d: d.assign(t=d.t.assign_attrs(units="C")), "'t'.*units='C'"),
        (lambda d: d.assign(rain=d.rain.assign_attrs(scale_factor=0.5)), "'rain'.*scale_factor=0.5"),
        (lambda d: d.assign(rain=d.rain.assign_attrs(_FillValue=-9)), "'rain'.*_FillValue=-9"),
        (lambda d: d.assign_coords(time=[4, 5]), "'time'.*int64"),
        (lambda d: d.drop_vars("time"), "has labels"),
        (lambda d: weather(4, 2, "noleap"), "calendar is noleap"),
    ],
)
def test_an_append_that_does_not_fit_changes_nothing(fast_path, change, match):
    store = stored(fast_path, weather())
    with pytest.raises(InvalidError, match=match):
        store.append(change(weather(4, 2)), dim="time")
    assert_identical(opened(fast_path), weather())


def test_an_append_keeps_the_meaning_of_codes_and_labels(fast_path):
    first = xr.Dataset(
        {"a": ("t", np.int16([2]), {"scale_factor": 0.5}), "depth": ((), 1, {"units": "m"})},
        {"t": np.float32([0])},
    )
    store = stored(fast_path, first)
    for more, match in [
        (xr.decode_cf(first), "'a'.*scale_factor=None"),
        (first.assign(depth=first.depth.assign_attrs(units="km")), "'depth'.*units='km'"),
        (first.assign_coords(t=[1e8 + 1]), "'t'.*rounded to float32"),
    ]:
        with pytest.raises(InvalidError, match=match):
            store.append(more, dim="t")
    store.append(more := first.assign_coords(t=[1.5]), dim="t")
    assert_identical(store.to_xarray(), xr.concat([first, more], "t", data_vars="minimal"))


@pytest.mark.parametrize("names", [["t"], ["t", "rain", "sky"]])
def test_concurrent_appenders_keep_each_day_together(fast_path, names):
    days = [weather(day, 1)[names] for day in range(13)]
    stored(fast_path, days[0])

    def work(own):
        store = Store(fast_path, "r+")
        for day in own:
            store.append(day, dim="time")

    threads = [threading.Thread(target=work, args=(days[first::3],)) for first in (1, 2, 3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_identical(opened(fast_path).sortby("time"), joined(days))


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_netcdf_out_and_in_again(fast_path, version, calendar):
    expected = weather(calendar=calendar).assign_attrs(range=np.int16([1, 2]))
    export_file(stored(fast_path, expected), file := fast_path.with_suffix(".nc"), netcdf_format=version)
    with netCDF4.Dataset(file) as written:
        assert written.data_model.startswith(f"NETCDF{version}")
    assert_identical(xr.load_dataset(file), expected)
    store = import_file(file.rename(file.with_suffix(".dat")), back := fast_path.with_name("back"))
    assert_identical(opened(back), expected)
    assert_array_equal(store["t"].labels["lat"], expected.lat)
    assert opened(back, decode_times=False).time.dtype.kind == "i"
    store.append(more := weather(4, 2, calendar), dim="time")
    export_file(store, file, netcdf_format=version)
    assert_identical(xr.load_dataset(file), joined([expected, more]))
    with pytest.raises(InvalidError, match=r"'time'.*would change"):
        store.append(more.assign_coords(time=more.indexes["time"].shift(1, "h")), dim="time")


def test_netcdf_takes_an_array_an_expression_and_large_parts(fast_path):
    values = da.random.default_rng(0).normal(size=(40, 200, 200), chunks=(7, 200, 200))
    expected = xr.DataArray(values, {"t": np.arange(40)}, ("t", "y", "x"), "cube")
    x, file, told = arraystore.save(fast_path, expected), fast_path.with_suffix(".nc"), []
    arraystore.configure(memory="16MB")
    export_file(x, file, progress=lambda done, total: told.append(done))
    assert_identical(xr.load_dataarray(file), expected)
    assert len(set(told)) > 5 and told[-1] == x.nbytes
    assert_identical(stored(fast_path.with_name("copy"), opened(fast_path)).to_xarray().cube, expected)
    export_file(x * 2, file, overwrite=True)
    assert_array_equal(xr.load_dataarray(file), values * 2)


def test_what_netcdf_cannot_hold_or_has_lost_is_refused(fast_path):
    store, file = Store(fast_path, "a"), fast_path.with_suffix(".nc")
    store.save("ids", [2**40] * 100)
    with pytest.raises(UnsupportedError, match=r"NetCDF 3.*int64"):
        export_file(store, file, netcdf_format=3)
    assert not file.exists()
    for format in ("NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"):
        xr.Dataset({"a": ("x", np.ones(1000))}).to_netcdf(file, format=format, engine="netcdf4")
        file.write_bytes(file.read_bytes()[:-800])
        with pytest.raises(InvalidError, match="cannot read"):
            import_file(file, fast_path)


@pytest.mark.filterwarnings("ignore:.*Zarr V3 specification")
@pytest.mark.parametrize("inner", ["", "w.zarr"])
def test_zipped_zarr(fast_path, inner):
    expected = weather()
    expected.to_zarr(folder := fast_path.with_name("w.zarr"), consolidated=False)
    file = shutil.make_archive(
        fast_path.with_name("w"), "zip", folder.parent if inner else folder, inner or "."
    )
    store = import_file(file, fast_path)
    assert_identical(opened(fast_path), expected)
    export_file(store, out := fast_path.with_name("out.zarr.zip"), members=["t", "lat"])
    shutil.unpack_archive(out, unpacked := fast_path.with_name("out.zarr"))
    assert_array_equal(xr.open_zarr(unpacked, consolidated=False).t, expected.t)


@pytest.mark.parametrize("version", [2, 3])
def test_a_dataset_is_exported_to_zarr_whole(fast_path, version):
    store, out = stored(fast_path, expected := weather(calendar="noleap")), fast_path.with_suffix(".zarr")
    export_file(store, out, zarr_format=version)
    assert_identical(xr.open_zarr(out, consolidated=False).load(), expected)
    export_file(store, out, members="t", chunks=(2, 2, 1), overwrite=True)
    assert xr.open_zarr(out, consolidated=False).t.encoding["chunks"] == (2, 2, 1)
    with pytest.warns(UserWarning, match="of array 't' are left out"):
        export_file(store["t"], out, overwrite=True)


def test_attributes_keep_names_that_the_store_uses(fast_path):
    attrs = {"dimension_names": ["a", "b"], "columns": ["c"]}
    dataset = xr.Dataset({"v": (("x", "y"), np.ones((2, 1)), attrs)})
    stored(fast_path, dataset)
    xr.testing.assert_identical(opened(fast_path), dataset)
