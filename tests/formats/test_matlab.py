"""MATLAB files: older ones against SciPy, and 7.3 laid out as MATLAB does it."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from arraystore import InvalidError, UnsupportedError, import_file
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


def test_texts_cells_and_struct_arrays_come_in_and_objects_are_named(source, fast_path):
    with h5py.File(source, "r+") as file:

        def chars(name, text):
            mark(
                node := file.create_dataset(
                    name, data=np.frombuffer(text.encode("utf-16-le"), "u2")[:, None]
                ),
                "char",
            )
            return node.ref

        def refs(name, *rows):
            return file.create_dataset(name, data=np.array(rows, h5py.ref_dtype).T)

        a, b, one = chars("#refs#/b", "é"), chars("#refs#/c", "a😀"), file["#refs#/a"].ref
        chars("word", "hi")
        mark(refs("names", [a, b, b], [a, a, b]), "cell")
        mark(refs("mixed", [one, a]), "cell")
        refs("people/name", [a, b]), refs("people/age", [one, one])
        mark(file["people"], "struct")
    store = import_file(source, fast_path)
    assert {name: store[name][...].tolist() for name in set(store) - {*DENSE, *SPARSE}} == {
        "word": ["hi"],
        "names": [["é", "a😀", "a😀"], ["é", "é", "a😀"]],
        "mixed/1": ["é"],
        "people/name": [["é", "a😀"]],
    } | {name: [[1.0]] for name in ("mixed/0", "people/0/age", "people/1/age")}
    with h5py.File(source, "r+") as file:
        mark(file.create_dataset("when", data=np.ones((1, 6), "u4")), "datetime")
    with pytest.raises(UnsupportedError, match=r"(?s)'when'.*'datetime'.*members=.*'matrix'"):
        import_file(source, fast_path, overwrite=True)
    assert import_file(source, fast_path, members="matrix", name="m")["m"][5, 6] == DENSE["matrix"][5, 6]
    with h5py.File(source, "r+") as file:
        file["mixed"][0, 0] = file["mixed"].ref
    with pytest.raises(InvalidError, match=r"mixed.*nested"):
        import_file(source, fast_path)


@pytest.mark.parametrize("compressed", [False, True])
def test_an_older_file(fast_path, compressed):
    dense = {name: values for name, values in DENSE.items() if "/" not in name}
    cells = np.empty((2, 2), object)
    cells[0], cells[1, 0], cells[1, 1] = ("é", ""), dense["waves"], {"x": dense["cube"]}
    others = {"s": dense | SPARSE, "c": cells, "words": np.array(["a", "bcd"], object), "none": {}}
    scipy.io.savemat(
        path := fast_path.with_suffix(".mat"), dense | SPARSE | others, do_compression=compressed
    )
    found = import_file(path, fast_path).to_dict()
    for prefix in "", "s/":
        for name, values in dense.items():
            assert_array_equal(found.pop(prefix + name), values, strict=True)
        for name, matrix in SPARSE.items():
            assert_array_equal(found.pop(prefix + name).toarray(), matrix.toarray(), strict=True)
    assert {name: values.tolist() for name, values in found.items()} == {
        "c/0/0": ["é"],
        "c/0/1": [],
        "c/1/0": dense["waves"].tolist(),
        "c/1/1/x": dense["cube"].tolist(),
        "words": [["a", "bcd"]],
        "none": [[[]]],
    }
    with pytest.raises(UnsupportedError, match="format='mat'"):
        import_file(path, fast_path, format="hdf5")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InvalidError, match="ends early"):
        import_file(path, fast_path)


@pytest.mark.parametrize("version", ["4_SOL2", "6.1_SOL2", "7.4_GLNX86"])
@pytest.mark.parametrize("name", ["matrix", "complex", "sparsecomplex", "stringarray"])
def test_files_that_matlab_wrote(fast_path, name, version):
    path = (
        Path(scipy.io.matlab.__file__).parent
        / f"tests/data/test{name}_{version.replace('4_S', '4.2c_S')}.mat"
    )
    if not path.exists():
        pytest.skip("SciPy came without its samples")
    found, wanted = import_file(path, fast_path)[f"test{name}"][...], scipy.io.loadmat(path)[f"test{name}"]
    found, wanted = (x.toarray() if scipy.sparse.issparse(x) else x for x in (found, wanted))
    assert found.tolist() == wanted.tolist() and found.dtype.char in "dDT"


@pytest.mark.skipif(not REAL.is_dir(), reason="the sample data is absent")
def test_a_real_file(fast_path):
    x = import_file(REAL / "testhdf5_7.4_GLNX86.mat", fast_path)["testdouble"]
    np.testing.assert_allclose(x[...], [np.arange(9) * np.pi / 4], strict=True)
