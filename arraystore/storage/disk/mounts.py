"""Telling a local disk, where a lock is seen by every user of a file, from a mount that other hosts may share."""

import ctypes
import os
import sys
from functools import cache

# The `f_type` of statfs(2). ext2 and ext3 have the number of ext4.
_LOCAL_NUMBERS = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0x2FC12FC1: "zfs",
    0x01021994: "tmpfs",
    0x794C7630: "overlayfs",
}
_LOCAL = {*_LOCAL_NUMBERS.values(), "apfs"}
_STATFS_BYTES = 4096  # more than any system's structure
_DARWIN_NAME = slice(72, 88)  # `f_fstypename`


def is_local(path: str) -> bool:
    """False for a network file system, and for any that is not known to be local."""
    return file_system(path) in _LOCAL


def file_system(path: str) -> str | None:
    """The name of the file system that holds `path`, or None if that is unknown."""
    found = ctypes.create_string_buffer(_STATFS_BYTES)
    if sys.platform not in ("linux", "darwin") or _statfs()(os.fsencode(path), found):
        return None
    if sys.platform == "darwin":
        return found.raw[_DARWIN_NAME].partition(b"\0")[0].decode()
    return _LOCAL_NUMBERS.get(ctypes.c_uint32.from_buffer(found).value)


@cache
def _statfs() -> "ctypes._NamedFuncPointer":
    library = ctypes.CDLL(None)
    # On Intel Macs the plain name is that of an older structure.
    return getattr(library, "statfs$INODE64", None) or library.statfs
