"""reprodb env"""

from __future__ import annotations

from pathlib import Path

import click

from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.report import text
from reprodb.runner import Worker


@click.command("env")
@options.python
@options.device
@options.as_json
def command(python: str | None, device: str | None) -> Output:
    """Show the facts about this machine that can move results.

    A record holds these as they stand when its case runs, with the versions of the packages that
    the case imports. Without --device, the first accelerator found is described.

    \b
    Example:
      reprodb env --json
    """
    with Worker(Path.cwd(), python) as worker:
        facts = worker.call.environment(device)
    return Output(facts, text.facts(facts))
