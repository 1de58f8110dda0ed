"""Experiment trackers are switched off, so that they neither report nor fail for being refused."""

from __future__ import annotations

import tempfile
from pathlib import Path

from reprodb.guard import importing
from reprodb.guard.importing import Function

VARIABLES = {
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


def _disabled(init: Function) -> Function:
    return lambda *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"})


def _skipped(function: Function) -> Function:
    return lambda *args, **kwargs: True


def _local(find: Function) -> Function:
    """However MLflow was given a server, it writes to this run's temporary folder."""
    return lambda *args, **kwargs: Path(tempfile.gettempdir(), "mlruns").as_uri()


def install() -> None:
    # A script's own arguments come before the variables.
    importing.replace("wandb", "init", _disabled)
    importing.replace("wandb", "login", _skipped)
    for name in ("get_tracking_uri", "_resolve_tracking_uri"):
        importing.replace("mlflow.tracking._tracking_service.utils", name, _local)
