"""Running the cases for the Action, and saving every run into the records folder."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import click

from reprodb import config, environments, git
from reprodb.ci.inputs import Inputs
from reprodb.engine import jobs
from reprodb.engine.case_run import Context
from reprodb.engine.checking import check_case
from reprodb.engine.outcome import Outcome, Report
from reprodb.errors import ReprodbError
from reprodb.report import terminal, view
from reprodb.report.sheet import Sheet
from reprodb.runner import Worker
from reprodb.schema.records import ERROR, split_target
from reprodb.store.folder import Store


def check(inputs: Inputs, sheet: Sheet, records: Path) -> dict[str, Any]:
    """Fill in the sheet, and return the JSON report. The current folder is the project's."""
    project = config.load(inputs.golden or None)
    with Worker(project.root, timeout=project.timeout) as worker:
        context = Context(project, worker, inputs.device or None)
        plan = jobs.plan(context, inputs.cases, None, recording=False)
        anything = plan.jobs or plan.failures
        plan, sheet.shard = plan.within(inputs.shard, context, inputs.bitwise), inputs.shard
        outcomes = [
            check_case(context, job, bitwise=inputs.bitwise, save_to=Store(records))
            for job in plan.jobs
        ]
    report = Report([*outcomes, *plan.failures], plan.left, inputs.shard)
    print(click.unstyle(terminal.render(report, words=inputs.cases)), flush=True)
    sheet.left = list(plan.left)
    if not anything:
        raise ReprodbError(
            "Every case is left to pytest or Python, so the Action has none to check. Run those "
            "in a step of their own."
        )
    top = git.toplevel(project.root) or Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    compared = any(outcome.verdict != ERROR for outcome in report.outcomes)
    for outcome in report.outcomes:
        entry = view.entry(outcome)
        entry.fails = outcome.verdict in inputs.fail_on or not compared
        file, entry.line = _place(outcome)
        path = Path(os.path.normpath(project.root / file))
        if os.path.isfile(path) and path.is_relative_to(top):
            entry.file = path.relative_to(top).as_posix()
        sheet.cases.append(entry)
        if outcome.actual and not sheet.environment:
            sheet.environment = environments.label(outcome.actual.environment)
    return report.to_json()


def _place(outcome: Outcome) -> tuple[str, int]:
    """The case's function or, if that never returned, the project's line that raised."""
    if record := outcome.actual or outcome.golden:
        return record.provenance.file, record.provenance.line
    frames = re.findall(r"^(.+?\.py):(\d{1,9}): ", outcome.details, re.MULTILINE)
    return (frames[-1][0], int(frames[-1][1])) if frames else (split_target(outcome.target)[0], 1)
