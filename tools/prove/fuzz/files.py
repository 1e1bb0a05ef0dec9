"""Sound files for the importers that have parsers of our own, and mutations of them."""

import io
import re
import zipfile
from pathlib import Path
from random import Random

import numpy as np
import scipy.sparse

import arraystore
from tools.prove.fuzz.mutation import mutated

_TEXTS = {
    "general.mtx": "%%MatrixMarket matrix coordinate real general\n% note\n4 5 4\n1 1 1.5\n2 3 -2e3\n4 5 7\n3 1 1\n",
    "symmetric.mtx": "%%MatrixMarket matrix coordinate pattern symmetric\n4 4 3\n1 1\n3 2\n4 1\n",
    "array.mtx": "%%MatrixMarket matrix array integer skew-symmetric\n3 3\n1\n2\n3\n",
    "complex.mtx": "%%MatrixMarket matrix coordinate complex hermitian\n2 2 2\n1 1 1 0\n2 1 3 -4\n",
    "x.libsvm": "1 1:0.5 7:2 # note\n-1 2:1e-3 3:4\n0\n1 9:1\n",
    "ranked.libsvm": "1 qid:3 1:0.5 7:2\n2 qid:3 2:1 3:4\n",
    "x.tns": "1 1 1 1.5\n2 3 1 2\n# note\n4 2 5 -3e2\n",
    "x.csv": 'a,b,"c d"\n1,2.5,3\n4,,6\n7,8,"9"\n',
    "x.tsv": "1\t2\t3\r\n4\t5\tnan\r\n",
}
NAMES = [*_TEXTS, "x.npy", "dense.npz", "csr.npz", "coo.npz", "bsr.npz", "dia.npz", "x.lmdb"]

_WORDS = [
    "",
    "0",
    "-1",
    "1e400",
    "nan",
    "1.5",
    "4294967296",
    "9223372036854775807",
    "1" + "0" * 30,
    "9" * 5000,
]
_WORDS += [
    ":",
    ",",
    '"',
    "\n",
    "\r",
    "\0",
    "%",
    "#",
    " ",
    "\xff",
    "(",
    "'",
    "True",
    "O",
    "pattern",
    "symmetric",
]


def build(name: str, path: Path) -> None:
    values = np.arange(48.0).reshape(8, 6) % 3
    if name in _TEXTS:
        path.write_bytes(_TEXTS[name].encode())
    elif name == "x.npy":
        np.save(path, np.asfortranarray(values))
    elif name == "dense.npz":
        np.savez(path, a=values, b=np.arange(5))
    elif name.endswith(".npz"):
        scipy.sparse.save_npz(path, scipy.sparse.coo_array(values).asformat(name[:3]))
    else:
        with arraystore.save(path.with_suffix(".arr"), values) as x:
            arraystore.export_file(x, path)


def mutate_file(rng: Random, path: Path) -> None:
    if path.suffix == ".lmdb":
        _mutate_records(rng, path)
    elif path.suffix == ".npz" and rng.random() < 0.8:
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as sound, zipfile.ZipFile(path, "w") as archive:
            chosen = rng.choice(sound.namelist())
            for name in sound.namelist():
                data = _mutated_npy(rng, sound.read(name)) if name == chosen else sound.read(name)
                archive.writestr(name, data, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    else:
        change = {".npy": _mutated_npy, ".npz": mutated}.get(path.suffix, _mutated_text)
        path.write_bytes(change(rng, path.read_bytes()))


def _mutated_text(rng: Random, data: bytes) -> bytes:
    if rng.random() < 0.15:
        return mutated(rng, data, (1,))
    words = re.findall(rb"\w+|\W", data) or [b""]
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = [i for i, word in enumerate(words) if word.isalnum() or rng.random() < 0.2] or [0]
        words[rng.choice(places)] = rng.choice([rng.choice(_WORDS).encode("latin-1"), rng.choice(words)])
    return b"".join(words)


def _mutated_npy(rng: Random, data: bytes) -> bytes:
    header, _, values = data[10:].partition(b"\n")
    if rng.random() < 0.1:
        return mutated(rng, data)
    if rng.random() < 0.5:
        values = mutated(rng, values)
    else:
        header = _mutated_text(rng, header.rstrip())
    return data[:8] + (len(header) + 1).to_bytes(2, "little") + header + b"\n" + values


def _mutate_records(rng: Random, path: Path) -> None:
    """Through the library, since the pages of the database are its own to parse, and it trusts them."""
    import lmdb

    with lmdb.open(str(path), subdir=path.is_dir()) as database, database.begin(write=True) as tx:
        records = list(tx.cursor())
        key, value = rng.choice([records[0], records[-1], rng.choice(records)])
        tx.delete(key)
        if rng.random() < 0.3:
            tx.put(_mutated_text(rng, key)[:500] or b"0", value)
        elif rng.random() < 0.9:
            tx.put(key, (_mutated_npy if value.startswith(b"\x93NUMPY") else _mutated_text)(rng, value))
