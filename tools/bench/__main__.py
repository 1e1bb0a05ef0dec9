"""The benchmark command: picks suites, runs them, and prints or records their tables."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from arraystore.runtime import budget
from tools.bench import ROOT, chart
from tools.bench.report import render_section, replace_section
from tools.bench.suites import SUITES, Settings, Suite, load_suite

PAGE = ROOT / "docs" / "benchmarks.md"


def _check_names(option: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            choices = ", ".join(dict.fromkeys(known)) or "none"
            raise click.BadParameter(
                f"{name!r} is not in these suites; they have {choices}", param_hint=option
            )


def _chosen(known: Sequence[str], given: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in known if not given or name in given)


def _run(
    name: str, suite: Suite, peers: Sequence[str], works: Sequence[str], scale: float, folder: Path
) -> str:
    settings = Settings(folder, scale, _chosen(suite.PEERS, peers), _chosen(suite.WORKS, works))
    memory, threads = budget.memory_limit(), budget.thread_limit()
    try:
        return render_section(name, suite.run(settings))
    finally:
        budget.configure(memory=memory, threads=threads)  # one suite's budget must not reach the next


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", metavar=f"[{'|'.join(SUITES)}]...", nargs=-1, type=click.Choice(SUITES))
@click.option("--peer", "peers", multiple=True, help="Race only this peer, or 'none'. Repeatable.")
@click.option("--work", "works", multiple=True, help="Measure only this work. Repeatable.")
@click.option(
    "--scale", type=click.FloatRange(min=0, min_open=True), default=1.0, help="Multiply the size of the data."
)
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, writable=True),
    default=".",
    help="Where the temporary data goes, and so which disk is measured.  [default: the current folder]",
)
@click.option(
    "--write", is_flag=True, help="Replace each suite's section of docs/benchmarks.md, and the chart."
)
def main(
    names: Sequence[str], peers: Sequence[str], works: Sequence[str], scale: float, folder: str, write: bool
) -> None:
    """Run benchmark suites, all of them by default, and print their tables as Markdown."""
    if write and (peers or works or scale != 1):
        raise click.UsageError("--write records whole runs only; leave out --peer, --work and --scale")
    suites = {name: load_suite(name) for name in names or SUITES}
    _check_names("--peer", peers, ["none", *(peer for suite in suites.values() for peer in suite.PEERS)])
    _check_names("--work", works, [work for suite in suites.values() for work in suite.WORKS])
    for name, suite in suites.items():
        if not _chosen(suite.WORKS, works):
            continue
        with tempfile.TemporaryDirectory(prefix="bench-", dir=folder) as scratch:
            section = _run(name, suite, peers, works, scale, Path(scratch).absolute())
        click.echo(section)
        if write:
            PAGE.write_text(replace_section(PAGE.read_text(), name, section))
    if write:
        chart.draw(PAGE.read_text())


if __name__ == "__main__":
    main(prog_name="python -m tools.bench")
