"""What GitHub says about this run: the repository, and the pull request behind it."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def dig(value: Any, *keys: str) -> str:
    """A nested string or number from GitHub's JSON, or nothing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return str(value) if isinstance(value, str | int) else ""


@dataclass
class Event:
    repository: str = ""
    server: str = "https://github.com"
    api: str = "https://api.github.com"
    run: str = ""  # the one that checked, which under workflow_run is not this one
    payload: Any = field(default_factory=dict)

    @classmethod
    def current(cls) -> Event:
        payload, variables = None, os.environ
        with contextlib.suppress(OSError, ValueError):
            payload = json.loads(Path(variables.get("GITHUB_EVENT_PATH", "")).read_bytes())
        upstream = dig(payload, "workflow_run", "id")
        return cls(
            variables.get("GITHUB_REPOSITORY", ""),
            (variables.get("GITHUB_SERVER_URL") or cls.server).rstrip("/"),
            variables.get("GITHUB_API_URL") or cls.api,
            upstream or variables.get("GITHUB_RUN_ID", ""),
            payload,
        )

    @property
    def number(self) -> str:
        return dig(self.payload, "pull_request", "number")

    @property
    def head(self) -> str:
        """The commit that its author pushed. GITHUB_SHA is a merge of it."""
        own = dig(self.payload, "pull_request", "head", "sha")
        return own or dig(self.payload, "workflow_run", "head_sha")

    @property
    def run_url(self) -> str:
        return f"{self.server}/{self.repository}/actions/runs/{self.run}" if self.run else ""

    def git_config(self, token: str) -> dict[str, str]:
        """Authorization for git, which sends it to this server alone."""
        basic = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        return (
            {f"http.{self.server}/.extraheader": f"Authorization: basic {basic}"} if token else {}
        )
