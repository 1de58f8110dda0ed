"""One comment on the pull request, found again by its marker and its author."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from reprodb.ci.event import Event, dig
from reprodb.ci.github import ATTEMPTS, Client, GitHubError, Unconfirmed

MAX_BYTES = 60_000  # GitHub refuses more than 65,536 characters


def pull_request(client: Client, event: Event) -> str | None:
    """Where to comment. None if there is no pull request, or if a newer push overtook this run."""
    pulls = f"/repos/{event.repository}/pulls"
    if event.number:
        newest = ""
        with contextlib.suppress(GitHubError):
            newest = dig(client.json("GET", f"{pulls}/{event.number}"), "head", "sha")
        return None if newest and event.head and newest != event.head else event.number
    # A fork writes its own artifacts, so the number never comes from them.
    owner = dig(event.payload, "workflow_run", "head_repository", "owner", "login")
    branch = dig(event.payload, "workflow_run", "head_branch")
    if owner and branch:
        for found in client.pages(pulls, state="open", head=f"{owner}:{branch}"):
            if dig(found, "head", "sha") == event.head:
                return dig(found, "number")
    return None


def upsert(client: Client, repository: str, number: str, key: str, markdown: str) -> None:
    marker = f"<!-- reprodb {key} -->"
    body, issues = {"body": f"{marker}\n{markdown}"}, f"/repos/{repository}/issues"
    is_ours = _author_test(client)
    for attempt in range(ATTEMPTS):
        ours = [
            dig(found, "id")
            for found in client.pages(f"{issues}/{number}/comments")
            if dig(found, "body").startswith(marker) and is_ours(found)
        ]
        try:
            if not ours:
                client.json("POST", f"{issues}/{number}/comments", body)
                return
            client.json("PATCH", f"{issues}/comments/{ours[0]}", body)
        except GitHubError as error:
            # A POST that failed may have landed, and a comment may be deleted under us.
            look_again = error.status == 404 if ours else isinstance(error, Unconfirmed)
            if not look_again or attempt == ATTEMPTS - 1:
                raise
            client.wait(2.0**attempt, error)
            continue
        for twin in ours[1:]:  # from two runs that raced; left alone, it would go out of date
            with contextlib.suppress(GitHubError):
                client.json("DELETE", f"{issues}/comments/{twin}")
        return


def _author_test(client: Client) -> Callable[[Any], bool]:
    """A person's token can ask for its name. A workflow's or an app's cannot, and is a bot."""
    try:
        login = dig(client.json("GET", "/user"), "login")
    except GitHubError as error:
        if error.status not in (403, 404):
            raise
        login = ""
    if login:
        return lambda comment: dig(comment, "user", "login") == login
    return lambda comment: dig(comment, "user", "login").endswith("[bot]")
