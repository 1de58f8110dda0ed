"""Run the outside benchmark and print its table and exceptions as Markdown."""

from __future__ import annotations

import fnmatch
import itertools
import json
import sys
from pathlib import Path

import click

from benchmarks.outside import tables, trials
from benchmarks.outside.edits import Row
from benchmarks.outside.sources import SOURCES
from reprodb.errors import ReprodbError
from reprodb.runner.worker import interpreter


@click.command()
@click.option("--source", "sources", multiple=True, type=click.Choice(list(SOURCES)))
@click.option("--case", "patterns", multiple=True, default=["*"], help="Such as 'linalg.*'.")
@click.option("--vision-python", help="The interpreter that has timm and torchvision.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Cases to run at once.")
@click.option(
    "--log", type=click.Path(dir_okay=False, path_type=Path), help="Keep results here, and resume."
)
def main(
    sources: tuple[str, ...],
    patterns: tuple[str, ...],
    vision_python: str | None,
    jobs: int,
    log: Path | None,
) -> None:
    """Record each entry, then check it on an old CPU's kernels and with each planted bug.

    Exits with 1 if a source could not be run.
    """
    try:
        vision = interpreter(vision_python)
    except ReprodbError:
        raise click.UsageError(f"There is no Python at {vision_python}.") from None
    chosen = [name for name in SOURCES if name in sources or not sources]
    rows = [
        row
        for row in (_logged(log) if log else ())
        if row["source"] in chosen and any(fnmatch.fnmatchcase(row["entry"], p) for p in patterns)
    ]
    unavailable = {}
    for is_vision, group in itertools.groupby(chosen, lambda name: SOURCES[name].vision):
        done = {name: [row["entry"] for row in rows if row["source"] == name] for name in group}
        click.echo(", ".join(done), err=True)
        try:
            new = trials.run(vision if is_vision else sys.executable, done, patterns, jobs)
        except trials.Unavailable as error:
            unavailable[", ".join(done)] = str(error)
            continue
        rows += new
        if log:
            with log.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in new)
    if not rows and not unavailable:
        raise click.UsageError(f"No entry matches {' or '.join(patterns)}.")
    click.echo(tables.markdown(rows, unavailable))
    sys.exit(bool(unavailable))


def _logged(log: Path) -> list[Row]:
    try:
        log.touch()
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        return list({(row["source"], row["entry"]): row for row in rows}.values())
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise click.UsageError(f"Cannot use the log {log} ({error!r}). Name another.") from None


if __name__ == "__main__":
    main()
