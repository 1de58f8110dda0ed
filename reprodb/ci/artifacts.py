"""The runs that CI saved, read from a folder, a zip or a workflow run. None of it is trusted."""

from __future__ import annotations

import fnmatch
import os
import re
import subprocess
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from reprodb import git
from reprodb.ci.branch import RUN_FILE
from reprodb.errors import ReprodbError, StoreError
from reprodb.schema.records import Record
from reprodb.store import files, manifest
from reprodb.store.folder import Store

MAX_BYTES = 2**31  # of a zip, packed or unpacked
MAX_FILES = 20_000
MAX_DEPTH = 8

_AGAIN = "Download the artifact again, or re-run the job."


def walk(folder: Path) -> Iterator[Path]:
    """The plain files of a downloaded folder. Links are not followed."""
    seen = 0
    for parent, folders, names in os.walk(folder):
        seen += len(folders) + len(names)
        if seen > MAX_FILES or len(Path(parent).relative_to(folder).parts) > MAX_DEPTH:
            raise ReprodbError(
                f"{folder} is over the limit of {MAX_FILES:,} files or {MAX_DEPTH} levels. Name "
                "the artifact's own folder."
            )
        folders.sort()
        paths = (Path(parent, name) for name in sorted(names))
        yield from (path for path in paths if path.is_file() and not path.is_symlink())


def read(folder: Path) -> list[tuple[Store, Record]]:
    """Every run under `folder` with the store that holds its data, all verified."""
    found = []
    for path in walk(folder.resolve()):
        if not RUN_FILE.fullmatch("/".join(path.parts[-3:]).lower()) or path.parent.name != "runs":
            continue
        store = Store(path.parents[2])
        try:
            record = manifest.read(path)
            if record.measurement is None or record.data is None:
                raise StoreError("it holds hashes only")
            store.load(record)
        except StoreError as error:
            name = "/".join(path.parts[-3:])
            raise ReprodbError(f"Cannot accept {name}: {error.reason}. {_AGAIN}") from None
        found.append((store, record))
    return found


def unpack(archive: Path, into: Path) -> None:
    """Only files named as a store names them come out, under paths chosen here."""
    too_large = ReprodbError(
        f"{archive.name} is over the limit of {MAX_BYTES // 2**30} GiB or {MAX_FILES:,} files. "
        "Check fewer cases in one job."
    )
    if archive.stat().st_size > MAX_BYTES:
        raise too_large
    try:
        with zipfile.ZipFile(archive) as source:
            entries = source.infolist()
            if len(entries) > MAX_FILES or sum(e.file_size for e in entries) > MAX_BYTES:
                raise too_large
            for entry in entries:
                name = "/".join(entry.filename.replace("\\", "/").lower().split("/")[-3:])
                if not RUN_FILE.fullmatch(name):
                    continue
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise NotImplementedError("only deflate is supported")  # others are unbounded
                with source.open(entry) as stream:
                    files.write(into / name, stream.read(entry.file_size + 1))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ReprodbError(f"Cannot read {archive.name} as a zip: {error}. {_AGAIN}") from None


def fetch(run: str, root: Path, repository: str | None, pattern: str, into: Path) -> None:
    """Unpack the artifacts of a workflow run whose names match `pattern`."""
    from reprodb.ci import github

    origin = git.Repository(root).ask("remote", "get-url", "origin")
    host, own = git.hosted_at(origin or "") or ("github.com", None)
    repository = repository or own or os.environ.get("GITHUB_REPOSITORY")
    if not repository or not re.fullmatch(r"[\w-]+/[\w.-]+", repository):
        raise ReprodbError(f"Cannot tell which repository has run {run}. Give --repo OWNER/NAME.")
    client = github.Client(*_access(host))
    base = f"/repos/{repository}/actions"
    try:
        listed = list(client.pages(f"{base}/runs/{run}/artifacts", "artifacts"))
        names = sorted({str(artifact.get("name")) for artifact in listed})
        chosen = [a for a in listed if fnmatch.fnmatch(str(a.get("name")).lower(), pattern.lower())]
        if not chosen:
            raise ReprodbError(
                f"Run {run} has no artifact named {pattern} (it has: {', '.join(names) or 'none'})."
                " Wait for it to finish, or name one with --artifact."
            )
        for artifact in chosen:
            if artifact.get("expired") or type(artifact.get("id")) is not int:
                raise ReprodbError(f"The artifact {artifact.get('name')} has expired. Re-run it.")
            archive = into / f"{artifact['id']}.zip"
            client.download(f"{base}/artifacts/{artifact['id']}/zip", archive, MAX_BYTES)
            unpack(archive, into)
            archive.unlink()
    except github.GitHubError as error:
        raise ReprodbError(
            f"Cannot fetch run {run} of {repository}. {error} Check the id, and that GH_TOKEN or "
            "`gh auth login` gives read access to its Actions; or download the zip yourself."
        ) from None


def _access(host: str) -> tuple[str, str]:
    """The API's address and a token. One meant for github.com goes to no host a remote names."""
    api, names = os.environ.get("GITHUB_API_URL"), ["GH_TOKEN", "GITHUB_TOKEN"]
    if not api and host in ("github.com", "ssh.github.com"):
        api, host = "https://api.github.com", "github.com"
    elif not api:
        api = f"https://api.{host}" if host.endswith(".ghe.com") else f"https://{host}/api/v3"
        names = ["GH_ENTERPRISE_TOKEN"]
    token = next(filter(None, map(os.environ.get, names)), "")
    if not token and "GITHUB_API_URL" not in os.environ:
        try:
            command = ["gh", "auth", "token", "--hostname", host]
            token = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
        except (OSError, subprocess.SubprocessError):
            token = ""
    return api, token
