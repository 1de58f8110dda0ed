"""Experiment trackers are switched off, and a script may download but not upload."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any, Callable

from reprodb.worker.guard import importing

Function = Callable[..., Any]

SWITCHED_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "false",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_UPLOAD = re.compile(rb"(POST|PUT|PATCH|DELETE) (?!\S*/paths-info/)[/h]")  # the Hub lists files so
_HOST = re.compile(rb"^host: *([\w.:-]+)", re.IGNORECASE | re.MULTILINE)
_SENDERS = [
    ("socket", "socket.send"),
    ("socket", "socket.sendall"),
    ("ssl", "SSLSocket.send"),
    ("ssl", "SSLObject.write"),
]


class Refused(RuntimeError):
    """Not an OSError, which clients would retry for minutes."""


def _reading_only(send: Function) -> Function:
    def checked(connection: Any, data: Any, *args: Any) -> Any:
        start = bytes(memoryview(data)[:2048])
        if request := _UPLOAD.match(start):
            host = found[1].decode() if (found := _HOST.search(start)) else "a server"
            raise Refused(f"reprodb refused a {request[1].decode()} request to {host}")
        return send(connection, data, *args)

    return checked


def _disabled(init: Function) -> Function:
    return lambda *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"})


def _skipped(function: Function) -> Function:
    return lambda *args, **kwargs: True


def _local(find: Function) -> Function:
    """However MLflow was given a server, it writes to this run's temporary folder."""
    return lambda *args, **kwargs: Path(tempfile.gettempdir(), "mlruns").as_uri()


def refuse() -> None:
    # A script's own arguments come before the variables.
    importing.replace("wandb", "init", _disabled)
    importing.replace("wandb", "login", _skipped)
    for name in ("get_tracking_uri", "_resolve_tracking_uri"):
        importing.replace("mlflow.tracking._tracking_service.utils", name, _local)
    for module, path in _SENDERS:
        importing.replace(module, path, _reading_only)
