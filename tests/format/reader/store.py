"""Version files, references, blocks and codecs."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numcodecs
import numpy as np

from . import entropy, log

COMPRESSORS = {1: numcodecs.LZ4, 2: numcodecs.Zstd, 3: numcodecs.Blosc, 4: numcodecs.GZip}


class Reference(NamedTuple):
    base: int
    nonce: int
    offset: int
    length: int
    size: int
    checksum: int
    children: int
    codec: int


def references(data):
    return [Reference(*fields) for fields in struct.iter_unpack("<QQQIIIHH", data)]


def undo_codec(data, codec):
    if codec == 5:
        return entropy.Block(data).decode()
    if codec & 15:
        data = bytes(COMPRESSORS[codec & 15]().decode(data))
    width = codec >> 8
    whole = len(data) // width * width if width else 0
    items, tail = np.frombuffer(data[:whole], np.uint8), data[whole:]
    if codec & 16:
        items = items.reshape(width, -1).T.ravel()
    if codec & 32:
        items = np.cumsum(items.view(f"<u{width}"), dtype=f"<u{width}")
    return items.tobytes() + tail


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def parse_version(data):
    """The JSON object of a version file or a tag, and its `format`. None for a tombstone or a lost version."""
    if data == b"LOST\n" or (len(data) == 41 and data.startswith((b"EXPIRED ", b"SKIPPED "))):
        return None
    magic, checksum, number = struct.unpack_from("<8sII", data)
    assert (magic, checksum) == (b"ARRSTORE", google_crc32c.value(data[12:])) and number in (1, 2)
    version = json.loads(data[16:].decode("utf-8"), parse_constant=refuse_constant)
    assert version.get("features") == ([] if number == 2 else None)
    return version | {"format": number}


class Folder:
    def __init__(self, path):
        self.path = Path(path)
        self.codecs = set()  # of the blocks read so far

    def files(self, folder):
        found = (self.path / folder).glob("*")
        return {file.name: file for file in found if not file.name.startswith(".")}

    def versions(self):
        """Each version by number, oldest first; None where only the number is left."""
        files = {int(name): f for name, f in self.files("versions").items() if name.isdigit()}
        found = {}
        for number in sorted(files):
            found[number] = version = self.version(files[number])
            if version and version.get("logs") and (own := files[number].with_suffix(".log")).exists():
                found |= log.logged_versions(version, own.read_bytes())
        return found

    def newest(self):
        versions = self.versions()
        return versions[max(versions)]

    def tags(self, folder="tags"):
        found = [self.version(file) for file in self.files(folder).values()]
        return {version["tag"]: version for version in found}

    def version(self, file):
        """With its whole catalog and its attributes in `body`, and the arrays' roots in `roots`."""
        if not (version := parse_version(file.read_bytes())):
            return None
        body = version["body"]
        version["roots"] = roots = {
            name: references(bytes.fromhex(text))[0] for name, text in version["roots"].items()
        }
        if "catalog" in body:
            records = {}
            for name in [name for name in roots if name.startswith("catalog/")]:
                for leaf, own in self.leaves(name[8:], roots[name], body["catalog"]["height"] - 1):
                    records |= leaf
                    roots |= own
            assert len(records) == body["catalog"]["count"]
            assert all(record["position"] < body["catalog"]["next"] for record in records.values())
            body["arrays"] = dict(sorted(records.items(), key=lambda item: item[1]["position"]))
        for name, holder in [("", body), *body.get("arrays", {}).items()]:
            if table := roots.get(f"attrs/{name}"):
                fields, large = self.document(table)
                holder["attrs"] = fields["attrs"] | {
                    k: json.loads(self.block(v)[1]) for k, v in large.items()
                }
        return log.with_carried(version)

    def leaves(self, first, ref, height):
        fields, roots = self.document(ref)
        assert (fields["height"], min(roots if height else fields["arrays"])) == (height, first)
        if not height:
            yield fields["arrays"], roots
        for name, child in roots.items() if height else ():
            yield from self.leaves(name, child, height - 1)

    def document(self, ref):
        children, payload = self.block(ref)
        fields = json.loads(payload.decode("utf-8"), parse_constant=refuse_constant)
        return fields, dict(zip(fields["roots"], children, strict=True))

    def root(self, version, name):
        return version["roots"].get(name)

    def block(self, ref):
        """A block's child references and its payload."""
        with open(self.path / "segments" / f"{ref.base}-{ref.nonce:016x}", "rb") as file:
            file.seek(ref.offset)
            data = file.read(ref.length)
        assert google_crc32c.value(data) == ref.checksum
        self.codecs.add(ref.codec)
        data = undo_codec(data, ref.codec)
        assert len(data) == ref.size
        return references(data[: 40 * ref.children]), data[40 * ref.children :]
