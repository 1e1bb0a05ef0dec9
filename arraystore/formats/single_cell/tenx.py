"""The count matrices of 10x Genomics, as AnnData with the names that scanpy gives. Their columns are the cells."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd

from arraystore.formats.chunked.hdf5_datasets import read_attrs
from arraystore.formats.incoming import Contents, Import, compressed_entries, reading
from arraystore.formats.lines import mtx
from arraystore.formats.outgoing import Export
from arraystore.formats.single_cell import hdf5_file
from arraystore.formats.single_cell.parts import UNS, contents_of
from arraystore.formats.single_cell.signs import matrix_files
from arraystore.formats.text import unpacked
from arraystore.model.values import Cells
from arraystore.runtime.errors import InvalidError, NotFoundError, UnsupportedError
from arraystore.write.sparse.batches import Batches

_RENAMED = {"id": "gene_ids", "genes": "gene_ids", "feature_type": "feature_types"}
_COLUMNS = ("gene_ids", "name", "feature_types", "chromosome", "start", "end")  # of features.tsv
_VECTORS = ("indptr", "indices", "data")
_PYTABLES = ("CLASS", "FILTERS", "PYTABLES_FORMAT_VERSION", "TITLE", "VERSION")


@dataclass(frozen=True)
class _Counts:
    X: Batches
    obs: pd.DataFrame
    var: pd.DataFrame
    uns: dict[str, Any] = field(default_factory=dict)


def read(request: Import, *, genome: str | None = None) -> Contents:
    source, attrs, others = request.source, dict[str, object](), dict[str, Any]()
    if source.is_dir():
        files = matrix_files(source)
        if len(set(each.parent for each in files)) < len(files):
            names = ", ".join(each.name for each in files)
            raise InvalidError(
                f"{source} has the matrices {names}; give one of those files, with format='10x'"
            )
        genomes = {each.parent.name: _of_folder(request, each) for each in files}
    elif "matrix.mtx" in source.name:
        genomes = {source.parent.name: _of_folder(request, source)}
    else:
        file = hdf5_file.opened(request)
        with reading(str(source)):
            attrs = read_attrs(file, str(source), without=_PYTABLES)
            keys = [key for key, node in file.items() if isinstance(node, h5py.Group) and "barcodes" in node]
            genomes = {key: _of_group(file[key], f"{key!r} in {source}") for key in keys}
            others = {key: _value(file[key]) for key in file if key not in keys}
    if not genomes:
        raise InvalidError(f"{source} holds no matrix with barcodes, as 10x Genomics writes it")
    counts = _joined(genomes) if genome is None else _picked(genomes, genome, source)
    parts = vars(counts) | {UNS: counts.uns | others}
    return contents_of(request, {name: partial(parts.get, name) for name in parts}, attrs)


def write(target: Path, export: Export) -> None:
    raise UnsupportedError("10x files can only be imported; export to .h5ad")


def _value(node: h5py.Group | h5py.Dataset) -> Any:
    if isinstance(node, h5py.Group):
        return {key: _value(each) for key, each in node.items()}
    return node.asstr("utf-8")[()] if h5py.check_string_dtype(node.dtype) else node[()]


def _of_group(group: h5py.Group, label: str) -> _Counts:
    """Version 3 keeps what it knows of the genes in an inner group. Whatever fits neither axis goes to `uns`."""
    rest = {key: _value(group[key]) for key in group if key not in _VECTORS}
    genes, cells = rest.pop("shape").tolist()
    features = rest.pop("features", None) or {key: rest.pop(key) for key in ("gene_names", "genes")}
    features.pop("_all_tag_keys", None)  # a list of the other keys

    def frame(found: dict[str, Any], index: str, length: int) -> pd.DataFrame:
        names, keys = found.pop(index), [key for key, each in found.items() if np.shape(each) == (length,)]
        keys = [key for key in dict.fromkeys([*_RENAMED, *keys]) if key in keys]
        return pd.DataFrame({_RENAMED.get(key, key): found.pop(key) for key in keys}, names)

    obs, var = (
        frame(rest, "barcodes", cells),
        frame(features, "name" if "name" in features else "gene_names", genes),
    )
    indptr, indices, data = (group[key] for key in _VECTORS)
    return _Counts(
        compressed_entries(indptr, indices, data, (cells, genes), "row", label), obs, var, rest | features
    )


def _of_folder(request: Import, matrix: Path) -> _Counts:
    """The three files may share a prefix, as they do in GEO."""
    prefix = re.sub(r"matrix\.mtx.*", "", matrix.name)
    member = mtx.read(replace(request, source=matrix, wanted=None)).members[0]
    if not isinstance(entries := member.data, Batches):
        raise InvalidError(f"{matrix} is dense, and 10x Genomics writes only the coordinate form")

    def table(length: int, *stems: str) -> pd.DataFrame:
        names = [f"{prefix}{stem}.tsv{end}" for stem in stems for end in ("", ".gz")]
        if (path := next(filter(Path.is_file, map(matrix.with_name, names)), None)) is None:
            raise NotFoundError(f"{matrix.parent} has {matrix.name}, but none of {', '.join(names)}")
        with reading(str(path)), path.open("rb") as raw, unpacked(raw) as file:
            found = pd.read_csv(file, sep="\t", header=None, dtype=str, keep_default_na=False)
        if len(found) != length:
            raise InvalidError(f"{path} has {len(found):,} lines, where {matrix.name} needs {length:,}")
        if found.shape[1] == 1 and found[0].str.contains("[,;]").all():
            raise InvalidError(f"{path} has commas or semicolons between its columns; save it with tabs")
        return found

    var, obs = table(entries.shape[0], "features", "genes"), table(entries.shape[1], "barcodes")
    names = _COLUMNS if var.shape[1] == len(_COLUMNS) else _COLUMNS[:3]
    var, obs = var.rename(columns=dict(enumerate(names))).rename(columns=str), obs.rename(columns=str)
    var.index = anndata.utils.make_index_unique(
        pd.Index(var.pop("name") if "name" in var else var["gene_ids"])
    )
    obs.index = obs.pop("0")
    turned = entries.mapped(
        entries.shape[::-1], lambda cells: Cells(cells.coords[::-1].copy(), cells.values), keeps_order=False
    )
    return _Counts(turned, obs.rename_axis(None), var.rename_axis(None), dict(member.attrs))


def _joined(genomes: dict[str, _Counts]) -> _Counts:
    """Side by side, as in version 3. A barcode that a genome lacks has no counts there."""
    first, *others = everyone = list(genomes.values())
    if not others:
        return first
    obs = pd.concat([each.obs for each in everyone])
    obs = obs[~obs.index.duplicated()]
    var = pd.concat([each.var.assign(genome=name) for name, each in genomes.items()])

    def batches() -> Iterator[Cells]:
        left = 0
        for each in everyone:
            rows = obs.index.get_indexer(each.obs.index)
            for cells in each.X.batches():
                yield Cells(
                    np.array([rows[cells.coords[0]], cells.coords[1] + left]), cells.values.astype(dtype)
                )
            left += len(each.var)

    if not all(each.obs.index.is_unique and each.obs.columns.empty for each in everyone):
        raise InvalidError("the genomes cannot be matched by barcode alone; pick one with genome= (--genome)")
    dtype = np.result_type(*(each.X.dtype for each in everyone))
    matrix = Batches((len(obs), len(var)), dtype, batches, count=sum(each.X.count or 0 for each in everyone))
    return _Counts(matrix, obs, var, {name: each.uns for name, each in genomes.items() if each.uns})


def _picked(genomes: dict[str, _Counts], genome: str, source: Path) -> _Counts:
    if genome in genomes:
        return genomes[genome]
    counts = _joined(genomes)
    known = counts.var["genome"].to_numpy() if "genome" in counts.var else np.array([*genomes], object)
    if not (kept := known == genome).any():
        raise NotFoundError(
            f"{source} has no genome {genome!r}; it has {', '.join(map(repr, pd.unique(known)))}"
        )
    columns = np.cumsum(kept) - 1

    def move(cells: Cells) -> Cells:
        cells = cells.where(kept[cells.coords[1]])
        return Cells(np.array([cells.coords[0], columns[cells.coords[1]]]), cells.values)

    return replace(counts, X=counts.X.mapped((len(counts.obs), int(kept.sum())), move), var=counts.var[kept])
