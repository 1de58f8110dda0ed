"""GitHub's REST API, with its pagination, rate limits and passing failures."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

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


class _Retry(Retry):
    """urllib3 counts the attempts, and never repeats a POST that may have landed."""

    client: Client

    def new(self, **changes: Any) -> Any:
        following = super().new(**changes)
        following.client = self.client
        return following

    def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
        return status_code in (403, 429) or (status_code >= 500 and method != "POST")

    def increment(self, method: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Waits as GitHub asks. Its reason is in the body, which is gone by the time of `sleep`."""
        response = kwargs.get("response")
        if method == "POST" and not response:  # urllib3 would repeat it after an error of TLS
            return Retry(0).increment(method, *args, **kwargs)
        following = super().increment(method, *args, **kwargs)
        delay, headers = 2.0 ** len(self.history), response.headers if response else {}
        error: GitHubError = Unconfirmed("No answer came.")
        if response:
            error = self.client.refusal(response.status, response.read(decode_content=True))
        if error.status in (403, 429):
            reset = headers.get("x-ratelimit-reset", "")
            spent = headers.get("x-ratelimit-remaining") == "0"
            limited = spent or error.status == 429 or "retry-after" in headers
            if headers.get("retry-after", "").isdecimal():
                delay = float(headers["retry-after"])
            elif spent and reset.isdecimal():
                delay = max(float(reset) - time.time(), 0) + 1
            elif limited or "rate limit" in str(error).lower():
                delay *= 60
            else:
                raise error
        self.client.wait(delay, error)
        return following


class Client:
    """The token goes to the host of `api` alone, and into no message."""

    def __init__(self, api: str, token: str, sleep: Callable[[float], None] = time.sleep) -> None:
        self._api, self._token, self._sleep = api.rstrip("/"), token.strip(), sleep
        self._waited = 0.0
        if not (self._token.isascii() and self._token.isprintable()):
            raise GitHubError("The token has characters that no token has. Copy it again.")
        self._session = requests.Session()
        retry = _Retry(
            ATTEMPTS - 1, allowed_methods=("GET", "PATCH", "DELETE"), raise_on_status=False
        )
        retry.client, retry.respect_retry_after_header = self, False
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry))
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
        try:
            response = self._session.request(method, url, timeout=(10, 60), **options)
        except requests.RequestException as cause:
            host = urlsplit(self._api).netloc or self._api
            raise Unconfirmed(f"No answer from {host} ({type(cause).__name__}).") from None
        if not response.ok:
            raise self.refusal(response.status_code, response.content)
        return response

    def _parsed(self, response: requests.Response) -> Any:
        try:
            return response.json() if response.content else None
        except (ValueError, RecursionError):
            raise GitHubError(f"{self._api} did not answer in JSON. Check the API URL.") from None

    def refusal(self, status: int, body: bytes) -> GitHubError:
        said = ""
        with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError):
            message = str(json.loads(body)["message"])
            said = f" ({(message.replace(self._token, '***') if self._token else message)[:200]})"
        kind = Unconfirmed if status >= 500 else GitHubError
        return kind(f"GitHub answered {status}{said}.", status)
