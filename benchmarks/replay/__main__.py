"""Replay the commits and print the table as Markdown."""

from __future__ import annotations

import json
from pathlib import Path

import click

from benchmarks.replay import clones, labels
from benchmarks.replay.repositories import REPOSITORIES
from benchmarks.replay.tables import tables
from benchmarks.replay.trials import Bench, Row


def _sources(context: click.Context, option: click.Parameter, given: list[str]) -> dict[str, Path]:
    found = {}
    for word in given:
        name, _, path = word.partition("=")
        if name not in REPOSITORIES or not path:
            raise click.BadParameter(f"write NAME=PATH, with one of {', '.join(REPOSITORIES)}.")
        found[name] = Path(path).expanduser()
    return found


def _logged(log: Path | None) -> list[Row]:
    lines = log.read_text().splitlines() if log and log.exists() else []
    return [json.loads(line) for line in lines]


@click.command()
@click.option("--repository", "names", multiple=True, type=click.Choice(list(REPOSITORIES)))
@click.option(
    "--source",
    "sources",
    multiple=True,
    metavar="NAME=PATH",
    callback=_sources,
    help="Read a repository from this clone, and not from GitHub.",
)
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    default="~/.cache/reprodb/replay",
    show_default=True,
    help="Keep clones from GitHub here.",
)
@click.option("--without-refactors", is_flag=True, help="Check without `--allow refactor`.")
@click.option("--log", type=click.Path(path_type=Path), help="Keep results here, and resume.")
def main(
    names: tuple[str, ...],
    sources: dict[str, Path],
    cache: Path,
    without_refactors: bool,
    log: Path | None,
) -> None:
    """Record at each commit's parent, check at the commit, and score that against its label."""
    allow, known = not without_refactors, labels.read()
    logged = {(r["repository"], r["commit"]): r for r in _logged(log) if r["allow"] == allow}
    rows = []
    for name in dict.fromkeys(names or REPOSITORIES):
        repository = REPOSITORIES[name]
        clone = sources.get(name) or clones.cached(repository, cache.expanduser())
        commits = clones.commits(repository, clone)
        with Bench(repository, clone, allow_refactors=allow) as bench:
            for commit in commits:
                row = logged.get((name, commit))
                if row is None:
                    kinds = {
                        case: labels.kind_of(known, name, commit, case) for case in bench.cases
                    }
                    refactored = [case for case in kinds if kinds[case] == labels.REFACTOR]
                    checks = bench.replay(commit, refactored)
                    row = {"repository": name, "commit": commit, "allow": allow, "checks": checks}
                    if log:
                        with log.open("a") as file:
                            print(json.dumps(row), file=file)
                rows.append(row)
    click.echo(tables(rows, known))


if __name__ == "__main__":
    main()
