"""Advice as sentences, each with the command to run."""

import shlex

from arraystore.cli.text import printable
from arraystore.runtime.limits import format_bytes
from arraystore.storage.cleanup.floor import GRACE
from arraystore.upkeep.advice import CompactAdvice, VacuumAdvice


def advice_lines(path: str, compact: CompactAdvice | None, vacuum: VacuumAdvice | None) -> list[str]:
    store, lines = shlex.quote(path), []
    if compact:
        lines += [f"Advice: arraystore compact {store}", f"  {_compact_gains(compact)}"]
    if vacuum:
        lines += [f"Advice: arraystore vacuum {store} --keep {vacuum.keep}", f"  {_vacuum_gains(vacuum)}"]
    return list(map(printable, lines)) or ["Advice: none; compact and vacuum would gain little."]


def _compact_gains(advice: CompactAdvice) -> str:
    gains = []
    if advice.fragments_before:
        gains.append(f"merges {advice.fragments_before:,} fragments into {advice.fragments_after:,}")
    if advice.leaves_before:
        gains.append(f"packs {advice.leaves_before:,} leaves into about {advice.leaves_after:,}")
    if advice.bytes_to_free:
        gains.append(f"lets the next vacuum free about {format_bytes(advice.bytes_to_free)} more")
    return f"{', '.join(gains)}; writes up to about {format_bytes(advice.bytes_to_write)}"


def _vacuum_gains(advice: VacuumAdvice) -> str:
    versions = f"{advice.versions_to_remove:,} old version{'s' * (advice.versions_to_remove != 1)}"
    text = f"frees {format_bytes(advice.bytes_to_free)}, and removes {versions} for good"
    if advice.held_version is None:
        return text
    when = f"once no process has version {advice.held_version} open"
    if advice.grace:
        when = f"within {GRACE.total_seconds() / 60:.0f} minutes, or now with --older-than 0s if nobody uses the store"
    return f"{text}; {format_bytes(advice.bytes_waiting)} more {when}"
