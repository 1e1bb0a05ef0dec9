"""Logs, and what their records do to a version."""

import base64
import copy
import json
import struct

import google_crc32c

OWN_KEYS = ("changes", "changed_attrs", "bytes_written", "message")


def logged_versions(version, data):
    """The versions of a log's records, given that of its file, with None for those that its cut has expired."""
    checksum, durable, cut = struct.unpack_from("<III", data.ljust(12))
    if checksum != google_crc32c.value(data[4:12]):
        durable = cut = 0
    found, at, before = [version], 12, struct.pack("<I", google_crc32c.value(version["id"].encode()))
    while at + 36 <= len(data):
        note_bytes, edit_bytes, commit, time = struct.unpack_from("<II16sd", data, at + 4)
        end = at + 36 + note_bytes + edit_bytes
        if struct.pack("<I", google_crc32c.value(before + data[at + 4 : end])) != data[at : at + 4]:
            break
        note, last = json.loads(data[at + 36 : end - edit_bytes]), found[-1]
        own = {"number": last["number"] + 1, "id": commit.hex(), "parent": last["id"], "time": time}
        later = edited(last, data[end - edit_bytes : end]) | own | {"operation": note.pop("operation")}
        later["body"] = {key: value for key, value in later["body"].items() if key not in OWN_KEYS} | note
        found.append(later)
        at, before = end, data[at : at + 4]
    assert len(found) > durable
    return {each["number"]: each if depth >= cut else None for depth, each in enumerate(found)}


def with_carried(version):
    for text in version.get("log", ()):
        version = edited(version, base64.b64decode(text))
    return version


def edited(version, edits):
    """An array's record gains `logged`: each write's place and bytes, oldest first."""
    content, size = struct.unpack_from("<16sI", edits)
    version, at = version | {"body": copy.deepcopy(version["body"])}, 20 + size
    for name, rows, writes, attrs, removed in json.loads(edits[20:at]):
        holder = version["body"] if name is None else version["body"]["arrays"][name]
        holder["attrs"] = {k: v for k, v in holder.get("attrs", {}).items() if k not in removed} | attrs
        if rows:
            holder["shape"][0] += rows
        if rows or writes:
            holder["content"] = content.hex()
        for place, nbytes in writes:
            holder.setdefault("logged", []).append((place, edits[at : at + nbytes]))
            at += nbytes
    return version
