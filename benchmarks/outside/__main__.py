"""Run the outside benchmark and print its table and exceptions as Markdown."""

from __future__ import annotations

import fnmatch
import json
import sys
from pathlib import Path

import click

from benchmarks.outside import tables, trials
from benchmarks.outside.sources import SOURCES
from reprodb.errors import ReprodbError
from reprodb.runner.worker import interpreter


@click.command()
@click.option("--source", "sources", multiple=True, type=click.Choice(list(SOURCES)))
@click.option("--case", "patterns", multiple=True, default=["*"], help="Such as 'linalg.*'.")
@click.option("--vision-python", help="The interpreter that has timm and torchvision.")
@click.option(
    "--log", type=click.Path(dir_okay=False, path_type=Path), help="Keep results here, and resume."
)
def main(
    sources: tuple[str, ...], patterns: tuple[str, ...], vision_python: str | None, log: Path | None
) -> None:
    """Exits with 1 if a source could not be run."""
    try:
        vision = interpreter(vision_python)
        if log:
            log.touch()
        logged = [json.loads(line) for line in log.read_text().splitlines()] if log else []
    except ReprodbError:
        raise click.UsageError(f"There is no Python at {vision_python}.") from None
    except (OSError, ValueError) as error:
        raise click.UsageError(f"Cannot use the log {log} ({error}). Name another.") from None
    rows, unavailable = [], {}
    for source in dict.fromkeys(sources or SOURCES):
        done = {row["entry"]: row for row in logged if row["source"] == source}
        rows += [done[e] for e in done if any(fnmatch.fnmatchcase(e, p) for p in patterns)]
        click.echo(f"{source}...", err=True)
        python = vision if SOURCES[source].vision else sys.executable
        try:
            for row in trials.run(source, python, patterns, done):
                rows.append(row)
                if log:
                    with log.open("a") as file:
                        print(json.dumps(row), file=file)
        except trials.Unavailable as error:
            unavailable[source] = str(error)
    if not rows and not unavailable:
        raise click.UsageError(f"No entry matches {' or '.join(patterns)}.")
    click.echo(tables.markdown(rows, unavailable))
    sys.exit(bool(unavailable))


if __name__ == "__main__":
    main()
