"""MATLAB 7.3 files, laid out as MATLAB does it."""

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from arraystore import UnsupportedError, import_file
from tests.paths import DATASETS

REAL = DATASETS / "real"
RANDOM = np.random.default_rng(0)
CLASSES = {"float64": "double", "float32": "single", "complex128": "double", "complex64": "single"}
DENSE = {
    "matrix": RANDOM.random((30, 7)),
    "cube": RANDOM.integers(-9, 9, (2, 3, 4), "i2"),
    "mask": RANDOM.random((3, 5)) > 0.5,
    "waves": (RANDOM.random((2, 3)) + 1j * RANDOM.random((2, 3))).astype("c8"),
    "nothing": np.zeros((0, 10), "f4"),
    "record/field": np.arange(3.0)[None],
}
SPARSE = {
    "graph": scipy.sparse.random_array((40, 9), density=0.2, format="csc", rng=0),
    "zeros": scipy.sparse.csc_array((5, 3)),
    "edges": scipy.sparse.csc_array(DENSE["mask"]),
    "phases": scipy.sparse.csc_array(DENSE["waves"].astype("c16")),
}


def as_stored(values):
    if values.dtype.kind == "c":
        return np.rec.fromarrays([values.real, values.imag], names="real,imag")
    return values.astype("u1") if values.dtype == bool else values


def mark(node, kind, **others):
    node.attrs.update(MATLAB_class=np.bytes_(kind), **others)


def class_of(values):
    return "logical" if values.dtype == bool else CLASSES.get(values.dtype.name, values.dtype.name)


@pytest.fixture
def source(fast_folder):
    with h5py.File(path := fast_folder / "in.mat", "w", userblock_size=512) as file:
        for name, values in DENSE.items():
            if values.size:
                chunks = (2, 8) if name == "matrix" else None
                mark(file.create_dataset(name, data=as_stored(values.T), chunks=chunks), class_of(values))
            else:
                shape = file.create_dataset(name, data=np.array(values.shape, "u8"))
                mark(shape, class_of(values), MATLAB_empty=np.uint8(1))
        mark(file["record"], "struct")
        for name, matrix in SPARSE.items():
            mark(group := file.create_group(name), class_of(matrix), MATLAB_sparse=np.uint64(matrix.shape[0]))
            group["jc"] = matrix.indptr.astype("u8")
            if matrix.nnz:
                group["ir"], group["data"] = matrix.indices.astype("u8"), as_stored(matrix.data)
        mark(file.create_dataset("#refs#/a", data=[[1.0]]), "double")
    with path.open("r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


@pytest.mark.filterwarnings("error::UserWarning")
def test_variables_have_the_shape_and_class_that_they_have_in_matlab(source, fast_path):
    store = import_file(source, fast_path)
    assert sorted(store) == sorted(DENSE | SPARSE)
    for name, values in DENSE.items():
        assert_array_equal(store[name][...], values, strict=True)
    for name, matrix in SPARSE.items():
        assert_array_equal(store[name][...].toarray(), matrix.toarray(), strict=True)
    assert not any(store[name].attrs for name in store)


def test_other_classes_are_refused_by_name(source, fast_path):
    with h5py.File(source, "r+") as file:
        mark(file.create_dataset("word", data=np.array([[104], [105]], "u2")), "char")
        mark(file.create_dataset("list", data=[[file["#refs#/a"].ref]], dtype=h5py.ref_dtype), "cell")
        mark(file.create_dataset("when", data=np.ones((1, 6), "u4")), "datetime")
    with pytest.raises(UnsupportedError, match=r"(?s)'list'.*'cell'.*'datetime'.*'char'.*members=.*'matrix'"):
        import_file(source, fast_path)
    assert (
        import_file(source, fast_path, members="matrix", tile=(4, 3))["matrix"][5, 6] == DENSE["matrix"][5, 6]
    )


@pytest.mark.parametrize("format", [None, "hdf5"])
def test_older_files_are_refused_by_name(fast_path, format):
    scipy.io.savemat(fast_path.with_suffix(".mat"), {"a": np.eye(2)})
    scipy.io.netcdf_file(fast_path.with_suffix(".nc"), "w").close()
    for suffix, match in {".mat": "-v7.3", ".nc": "NetCDF-3.*nccopy"}.items():
        with pytest.raises(UnsupportedError, match=match):
            import_file(fast_path.with_suffix(suffix), fast_path, format=format)


@pytest.mark.skipif(not REAL.is_dir(), reason="the sample data is absent")
def test_a_real_file(fast_path):
    x = import_file(REAL / "testhdf5_7.4_GLNX86.mat", fast_path)["testdouble"]
    np.testing.assert_allclose(x[...], [np.arange(9) * np.pi / 4], strict=True)
