"""A suite's results as Markdown, with the hardware and the library versions that produced them."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import arraystore
from arraystore.runtime.limits import format_bytes


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


@dataclass(frozen=True)
class Report:
    summary: str
    tables: Sequence[Table]
    packages: Sequence[str] = ()  # whose versions matter, beside ours and NumPy's


def format_seconds(seconds: float) -> str:
    units = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"))
    size, unit = next((entry for entry in units if seconds >= entry[0]), units[-1])
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def verdict(met: bool) -> str:
    return "yes" if met else "**no**"


def _hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0))
    processor = f"{model[1]}, {platform.machine()}" if model else platform.machine()
    return f"{cores} cores ({processor}), {format_bytes(memory)} of memory, {platform.system()}"


def _render_table(table: Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *table.rows]
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join(filter(None, [f"### {table.title}", body, table.note]))


def render_section(suite: str, report: Report) -> str:
    packages = dict.fromkeys(["numpy", "numcodecs", *report.packages])
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    provenance = (
        f"Measured with `python -m tools.bench {suite}` on {_hardware()}.\n"
        f"Python {platform.python_version()}, arraystore {arraystore.__version__}, {versions}."
    )
    tables = [_render_table(table) for table in report.tables if table.rows]
    return "\n\n".join([report.summary, *tables, provenance]) + "\n"


def replace_section(page: str, suite: str, section: str) -> str:
    """Put `section` between the suite's marks. A suite without marks gets them at the end of the page."""
    begin, end = f"<!-- begin {suite} -->\n", f"<!-- end {suite} -->\n"
    if begin not in page:
        page += f"\n{begin}{end}"
    start = page.index(begin) + len(begin)
    return page[:start] + section + page[page.index(end, start) :]
