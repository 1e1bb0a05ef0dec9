"""Packed and masked variables and their dimensions, in and out, against xarray and netCDF4."""

import sys

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import arraystore
from arraystore import InvalidError, UnsupportedError, export_file, import_file
from tests.formats.test_memory import assert_within
from tests.paths import DATASETS

REAL = DATASETS / "real"
KINDS = ["nc", "zarr2", "zarr3"]
ENCODINGS = {
    "packed": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767},
    "marked": {"dtype": "f4", "_FillValue": 1e20},
    "missing": {"dtype": "i4", "missing_value": -1},
    "unsigned": {"dtype": "i1", "_Unsigned": "true", "scale_factor": 1.25, "_FillValue": -1},
    "plain": {},
}


def write(dataset, folder, kind, **options):
    if kind == "nc":
        dataset.to_netcdf(path := folder / "in.nc", engine="netcdf4", **options)
    else:
        dataset.to_zarr(path := folder / "in.zarr", zarr_format=int(kind[-1]), consolidated=False, **options)
    return path


def read(path, **options):
    own = {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "netcdf4"}
    return xr.load_dataset(path, **own, **options)


def exported(store, folder, kind):
    path = folder / ("out.h5" if kind == "nc" else "out.zarr")
    export_file(store, path, overwrite=True, **({} if kind == "nc" else {"zarr_format": int(kind[-1])}))
    return path


@pytest.fixture(params=KINDS)
def weather(request, fast_folder):
    values = np.random.default_rng(0).normal(280, 5, (6, 4))
    values[1, 2] = np.nan
    variables = {name: (("time", "x"), values, {"units": "K"}) for name in ENCODINGS}
    variables |= {"rain": (("x", "time"), np.eye(4, 6, dtype="i4")), "height": ((), 2.0)}
    dataset = xr.Dataset(variables, {"time": np.arange(6).astype("M8[D]").astype("M8[ns]")}, {"by": "me"})
    return write(dataset, fast_folder, request.param, encoding=ENCODINGS)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the attribute")
@pytest.mark.parametrize("decode", [True, False])
def test_variables_read_as_in_xarray_and_return_to_it_unchanged(weather, fast_path, decode):
    store = import_file(weather, fast_path, decode=decode)
    expected = read(weather, mask_and_scale=decode, decode_times=False)
    assert sorted(store) == sorted(expected.variables) and store.attrs == {"by": "me"}
    for name, variable in expected.variables.items():
        assert_array_equal(store[name][...], variable.values, strict=True)
        attrs = {key: value for key, value in variable.attrs.items() if value == value}
        assert store[name].attrs == attrs | (
            {"dimension_names": list(variable.dims)} if variable.dims else {}
        )
    for kind in KINDS:
        xr.testing.assert_identical(read(exported(store, fast_path.parent, kind)), read(weather))


@pytest.mark.parametrize("kind", KINDS)
def test_an_integer_is_never_rounded(fast_path, kind):
    ids, fill = np.array([2**53 + 1, 2**60, -(2**63) + 2]), {"_FillValue": -(2**63) + 2}
    dataset = xr.Dataset({"ids": ("a", ids, fill), "exact": ("b", ids[1:], fill)})
    source = write(dataset, fast_path.parent, kind)
    with pytest.raises(InvalidError, match=f"'ids'.*round the integer {ids[0]}.*decode=False"):
        import_file(source, fast_path)
    assert_array_equal(import_file(source, fast_path, members="exact")["exact"][...], [2.0**60, np.nan])
    assert_array_equal(import_file(source, fast_path, members="ids", decode=False)["ids"][...], ids)


@pytest.mark.parametrize(
    ("codes", "attrs", "values"),
    [
        (np.array([100, -100], "i1"), {"scale_factor": np.int8(3)}, [300, -300]),
        (np.array([1, 2, 3], ">i2"), {"missing_value": [1, 3]}, [np.nan, 2, np.nan]),
        (np.array([1e20, 2], "f4"), {"missing_value": 1e20}, [np.nan, 2]),
        (np.array([-1, -2], "i1"), {"_Unsigned": "true"}, [255, 254]),
        (np.array([-1, -2], "i1"), {"_Unsigned": np.bytes_("true"), "missing_value": -1}, [np.nan, 254]),
        (np.array([255, 2], "u1"), {"_FillValue": -9999}, [255, 2]),
    ],
)
def test_attributes_as_other_writers_give_them(fast_path, codes, attrs, values):
    with h5py.File(source := fast_path.with_suffix(".h5"), "w") as file:
        file.create_dataset("a", data=codes).attrs.update(attrs)
    x = import_file(source, fast_path)["a"]
    assert_array_equal(x[...], values)
    assert not x.attrs


def test_what_cannot_be_decoded_is_refused_with_the_way_out(fast_path, monkeypatch):
    with h5py.File(source := fast_path.with_suffix(".h5"), "w") as file:
        file.create_dataset("text", data=[1]).attrs["scale_factor"] = "large"
        file.create_dataset("long", data=[2**24 + 1], dtype="i4").attrs["scale_factor"] = np.float32(2)
    for name, match in {"text": "scale_factor='large'", "long": "float32.*round"}.items():
        with pytest.raises(InvalidError, match=f"{match}.*decode=False"):
            import_file(source, fast_path, members=name)
    with pytest.raises(UnsupportedError, match="decode must be"):
        import_file(source, fast_path, decode="no")
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(UnsupportedError, match="pip install xarray"):
        import_file(source, fast_path, members="long")
    assert import_file(source, fast_path, decode=False)["text"].attrs == {"scale_factor": "large"}


def test_files_of_the_netcdf_library_mean_the_same_to_it_after_a_round_trip(fast_path):
    with netCDF4.Dataset(source := fast_path.with_suffix(".nc"), "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 2)
        file.createDimension("y", 3)
        file.createVariable("long", "f4", ("time", "x"))[:4] = np.ma.masked_equal(np.eye(4, 2), 1)
        file.createVariable("short", "i2", ("time",), fill_value=-9)[:2] = [5, 6]
        file.createVariable("x", "f8", ("time", "x"))[:4] = 7  # named after a dimension, but no coordinate
        file.createVariable("y", "f8", ("y", "x"))[:] = 8
        packed = file.createGroup("inner").createVariable("packed", "i2", ("x", "y"))
        packed.setncatts({"scale_factor": -100.0, "valid_min": np.int16(-9), "valid_max": np.int16(0)})
        packed[:] = [[100, 200, 900], [0, 0, 300]]
    store = import_file(source, fast_path)
    assert sorted(store) == ["inner/packed", "long", "short", "x", "y"]
    with netCDF4.Dataset(source) as before, netCDF4.Dataset(exported(store, fast_path.parent, "nc")) as after:
        for name in store:
            expected = before[name][...].astype("f8").filled(np.nan)
            assert_array_equal(store[name][...], expected)
            assert_array_equal(after[name][...].astype("f8").filled(np.nan), expected)
            assert store[name].attrs["dimension_names"] == list(before[name].dimensions)


@pytest.mark.parametrize("kind", KINDS)
def test_any_store_opens_in_xarray_and_comes_back_as_it_was(fast_path, kind):
    store = arraystore.Store(fast_path, "a")
    with store.transaction():
        store.save("square", np.eye(3))
        store.save("labels", np.arange(5, dtype="u1"))
        store.save("flags", np.array([True, False]))
        store.save("none", np.zeros((0, 3)))
        store.save("one", np.int64(0))
        store.create("sevens", (40, 2), "i2", fill_value=7, tile=(4, 2))[3] = 0
        store.create("gaps", (9,), "f4", fill_value=np.nan)[3] = 0
    target = exported(store, fast_path.parent, kind)
    dataset, back = read(target), import_file(target, fast_path.with_suffix(".back"))
    for name in store:
        assert_array_equal(dataset[name].values, store[name][...])
        assert len(set(dataset[name].dims)) == store[name].ndim
        assert_array_equal(back[name][...], store[name][...], strict=True)
        assert_array_equal(back[name].fill_value, store[name].fill_value)
        assert not back[name].attrs


@pytest.mark.parametrize("kind", KINDS)
def test_names_that_no_longer_fit_are_not_shared(fast_path, kind):
    store = arraystore.Store(fast_path, "a")
    arrays = {
        "grown": (np.ones((5, 2)), ["t", "x"]),
        "t": (np.arange(3), ["t"]),
        "partly": (np.ones((3, 4)), ["t", None]),
        "flattened": (np.ones(6), ["t", "x"]),
        "unnamed": (np.eye(3), None),
    }
    for name, (values, dims) in arrays.items():
        store.save(name, values, attrs={"dimension_names": dims} if dims else {})
    dataset = read(exported(store, fast_path.parent, kind))
    for name, (values, _) in arrays.items():
        assert_array_equal(dataset[name].values, values)
    assert [dataset["grown"].dims, dataset["partly"].dims] == [("grown_dim_0", "x"), ("t", "partly_dim_1")]


def test_the_structure_of_another_file_is_not_exported_as_this_one_s(fast_path):
    store = arraystore.Store(fast_path, "a")
    scale = {"CLASS": "DIMENSION_SCALE", "NAME": "t", "_Netcdf4Dimid": 0}
    store.save("t", np.arange(2), attrs=scale)
    store.save("a", np.eye(2, 3), attrs={"_Netcdf4Coordinates": [0, 0], "MATLAB_class": "double"})
    target = exported(store, fast_path.parent, "nc")
    assert_array_equal(read(target)["a"].values, np.eye(2, 3))
    back = import_file(target, fast_path.with_suffix(".back"))
    assert back["a"].shape == (2, 3) and back["t"].attrs == scale


def test_zarr_2_holds_every_cell_that_its_fill_value_cannot_stand_for(fast_path):
    store = arraystore.Store(fast_path, "a")
    store.create("small", (8,), "i4", tile=(2,))
    small = zarr.open_array(exported(store, fast_path.parent, "zarr2") / "small")
    assert (small.fill_value, small.nchunks_initialized) == (None, 4)
    store.create("vast", (1 << 20, 1 << 20), "f4")
    with pytest.raises(UnsupportedError, match=r"'vast'.*zarr_format=3"):
        exported(store, fast_path.parent, "zarr2")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_decoding_stays_within_the_budget(tmp_path):
    codes = np.random.default_rng(0).integers(-99, 99, (1500, 4000), "i2")  # 48 MB once decoded
    for name, part in (("small", codes[:100]), ("large", codes)):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            dataset = file.create_dataset("a", data=part, chunks=(100, 1000))
            dataset.attrs.update(scale_factor=0.5, _FillValue=np.int16(7))
    work = "arraystore.import_file(path, path + '.arr', encoding='plain', codec='none')"
    assert_within(24 << 20, work, sorted(tmp_path.iterdir())[::-1])
    x = arraystore.open(tmp_path / "large.h5.arr", name="a")
    assert_array_equal(x[::7], np.where(codes == 7, np.nan, codes / 2)[::7])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_xarray_streams_within_the_budget(tmp_path):
    values = np.random.default_rng(0).normal(size=(160, 200, 250))  # 64 MB
    for name, part in (("small", values[:20]), ("large", values)):
        xr.Dataset({"a": (("t", "y", "x"), part)}).to_netcdf(tmp_path / f"{name}.nc")
    work = (
        "(store := arraystore.Store(path + '.arr', 'a'))"
        ".update(__import__('xarray').open_dataset(path, chunks={'t': 2})), "
        "arraystore.export_file(store, path + '.nc')"
    )
    assert_within(32 << 20, work, sorted(tmp_path.iterdir())[::-1])
    assert_array_equal(read(tmp_path / "large.nc.nc").a, values)


@pytest.mark.skipif(not REAL.is_dir(), reason="the sample data is absent")
def test_a_real_file(fast_path):
    store, expected = import_file(REAL / "netcdf4_packed.nc", fast_path), read(REAL / "netcdf4_packed.nc")
    assert sorted(store) == sorted(expected.variables)
    assert_array_equal(store["azi_angle_trip"][...], expected["azi_angle_trip"].values, strict=True)
