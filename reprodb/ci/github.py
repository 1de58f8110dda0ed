"""GitHub's REST API, with its pagination, rate limits and passing failures."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from reprodb import __version__
from reprodb.errors import ReprodbError

ATTEMPTS = 5
_PATIENCE = 180  # seconds that one client may spend waiting, in all
_MAX_PAGES = 100


class GitHubError(ReprodbError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unconfirmed(GitHubError):
    """No answer came, or a server error: what was asked for may or may not have happened."""


class Client:
    """The token goes to the host of `api` alone, and into no message."""

    def __init__(self, api: str, token: str, sleep: Callable[[float], None] = time.sleep) -> None:
        self._api, self._token, self._sleep = api.rstrip("/"), token.strip(), sleep
        self._waited = 0.0
        if not (self._token.isascii() and self._token.isprintable()):
            raise GitHubError("The token has characters that no token has. Copy it again.")
        self._session = requests.Session()
        self._session.auth = self._authorize  # as a header alone, ~/.netrc would override it
        self._session.headers.update(
            {"Accept": "application/vnd.github+json", "User-Agent": f"reprodb/{__version__}"}
        )

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def json(self, method: str, path: str, body: Any = None) -> Any:
        """A POST is never repeated blindly: it raises Unconfirmed, and the caller looks first."""
        return self._parsed(self._send(method, self._api + path, json=body))

    def pages(self, path: str, key: str = "", **query: str) -> Iterator[dict[str, Any]]:
        """Every item of a listing, which lies under `key` if the answer is an object."""
        response = self._send("GET", self._api + path, params={**query, "per_page": "100"})
        for _ in range(_MAX_PAGES):
            page = self._parsed(response)
            items = page.get(key) if key and isinstance(page, dict) else page
            if not isinstance(items, list):
                raise GitHubError(f"GitHub's answer for {path} is not a list. Check the API URL.")
            yield from (item for item in items if isinstance(item, dict))
            following = response.links.get("next", {}).get("url")
            if not following:
                return
            if urlsplit(following)[:2] != urlsplit(self._api)[:2]:
                raise GitHubError(f"The next page of {path} is on another host. Check the API URL.")
            response = self._send("GET", following)
        raise GitHubError(f"{path} has more than the limit of {_MAX_PAGES} pages.")

    def download(self, path: str, to: Path, limit: int) -> None:
        """GitHub redirects to a storage host, to which requests does not pass the token on."""
        with self._send("GET", self._api + path, stream=True) as response, open(to, "wb") as file:
            try:
                for chunk in response.iter_content(2**20):
                    if file.tell() + len(chunk) > limit:
                        raise GitHubError(f"The download is over the limit of {limit:,} bytes.")
                    file.write(chunk)
            except requests.RequestException:
                raise GitHubError("The download broke off. Try again.") from None

    def wait(self, seconds: float, because: GitHubError) -> None:
        self._waited += seconds
        if self._waited > _PATIENCE:
            raise GitHubError(f"{because} Try again in {seconds:.0f} seconds.", because.status)
        self._sleep(seconds)

    def _send(self, method: str, url: str, **options: Any) -> requests.Response:
        attempt = 0
        while True:
            error: GitHubError
            delay = 2.0**attempt
            try:
                response = self._session.request(method, url, timeout=(10, 60), **options)
            except requests.RequestException as cause:
                host = urlsplit(self._api).netloc or self._api
                error = Unconfirmed(f"No answer from {host} ({type(cause).__name__}).")
            else:
                if response.ok:
                    return response
                status, said = response.status_code, self._said(response)
                kind = Unconfirmed if status >= 500 else GitHubError
                error = kind(f"GitHub answered {status}{said and f' ({said})'}.", status)
                if status == 429 or (status == 403 and _limited(response, said)):
                    delay = _asked_delay(response, 60 * delay)
                elif status < 500:
                    raise error
            attempt += 1
            if attempt == ATTEMPTS or (method == "POST" and isinstance(error, Unconfirmed)):
                raise error
            self.wait(delay, error)

    def _parsed(self, response: requests.Response) -> Any:
        try:
            return response.json() if response.content else None
        except (ValueError, RecursionError):
            raise GitHubError(f"{self._api} did not answer in JSON. Check the API URL.") from None

    def _said(self, response: requests.Response) -> str:
        with contextlib.suppress(GitHubError, KeyError, TypeError):
            message = str(self._parsed(response)["message"])
            return (message.replace(self._token, "***") if self._token else message)[:200]
        return ""


def _limited(response: requests.Response, said: str) -> bool:
    return (
        "retry-after" in response.headers
        or response.headers.get("x-ratelimit-remaining") == "0"
        or "rate limit" in said.lower()
    )


def _asked_delay(response: requests.Response, otherwise: float) -> float:
    after, reset = (response.headers.get(name, "") for name in ("retry-after", "x-ratelimit-reset"))
    if after.isdecimal():
        return float(after)
    if response.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(float(reset) - time.time(), 0) + 1
    return otherwise
