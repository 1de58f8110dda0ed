"""The parts of GitHub's API that reprodb uses, served on loopback under an Enterprise path.

Run as a script, it serves a pickled Hub for as long as a command runs.
"""

import contextlib
import json
import pickle
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

TOKEN = "fake-token-0123456789"
BOT = "github-actions[bot]"


@dataclass
class Fault:
    """Answers the next matching request. One that `lands` is carried out first."""

    method: str
    status: int
    headers: dict = field(default_factory=dict)
    lands: bool = False
    path: str = "comments"
    message: str = "no"


@dataclass
class Hub:
    comments: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    requests: list = field(default_factory=list)  # method, path, Authorization
    artifacts: dict = field(default_factory=dict)  # name -> zip, or None once expired
    read_only: bool = False
    login: str = BOT
    head: str = ""
    api: str = ""
    storage: str = ""

    def add(self, body, login="someone"):
        number = max([0, *(comment["id"] for comment in self.comments)]) + 1
        self.comments.append({"id": number, "body": body, "user": {"login": login}})
        return self.comments[-1]

    def ours(self):
        return [c["body"] for c in self.comments if c["user"]["login"] == self.login]

    def answer(self, method, path, query, body):
        if method != "GET" and self.read_only:
            return 403, {"message": "Resource not accessible by integration"}, {}
        if body and len(body["body"]) > 65536:
            return 422, {"message": "Body is too long"}, {}
        pull = {"number": 7, "head": {"sha": self.head}}
        path = path.replace("/repositories/1/", "/repos/o/r/").removeprefix("/api/v3")
        if path == "/user":
            return (403, {}, {}) if self.login == BOT else (200, {"login": self.login}, {})
        if path == "/repos/o/r/pulls/7":
            return 200, pull, {}
        if path == "/repos/o/r/pulls":
            return 200, [pull] * (query["head"] == "fork:feature"), {}
        if path == "/repos/o/r/issues/7/comments":
            if method == "POST":
                return 201, self.add(body["body"], self.login), {}
            page, size = int(query.get("page", 1)), int(query.get("per_page", 30))
            link = f"{self.api}/repositories/1/issues/7/comments?"
            link += urlencode({"page": page + 1, "per_page": size})
            more = {"Link": f'<{link}>; rel="next"'} if page * size < len(self.comments) else {}
            return 200, self.comments[(page - 1) * size : page * size], more
        for comment in self.comments:
            if path == f"/repos/o/r/issues/comments/{comment['id']}":
                self.comments.remove(comment) if method == "DELETE" else comment.update(body)
                return 200, comment, {}
        if path == "/repos/o/r/actions/runs/42/artifacts":
            listed = enumerate(self.artifacts.items())
            found = [{"id": i, "name": name, "expired": not data} for i, (name, data) in listed]
            return 200, {"artifacts": found}, {}
        if match := re.fullmatch(r"/repos/o/r/actions/artifacts/(\d+)/zip", path):
            return 302, b"", {"Location": f"{self.storage}/blob/{match[1]}"}
        if path.startswith("/blob/"):
            return 200, list(self.artifacts.values())[int(path[6:])], {}
        return 404, {"message": "Not Found"}, {}


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        hub, url, method = self.server.hub, urlsplit(self.path), self.command
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        hub.requests.append((method, url.path, self.headers.get("Authorization")))
        fault = next((f for f in hub.faults if f.method == method and f.path in url.path), None)
        if url.path.startswith("/api") and hub.requests[-1][2] != f"Bearer {TOKEN}":
            status, answer, headers = 401, {"message": "Bad credentials"}, {}
        elif fault is None or fault.lands:
            status, answer, headers = hub.answer(method, url.path, dict(parse_qsl(url.query)), body)
        if fault:
            hub.faults.remove(fault)
            if not fault.status:
                return  # hang up
            status, answer, headers = fault.status, {"message": fault.message}, fault.headers
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_DELETE = handle_any

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def listening(handler, **attributes):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def serving(hub):
    with listening(_Handler, hub=hub) as api, listening(_Handler, hub=hub) as storage:
        hub.api, hub.storage = f"{api}/api/v3", storage
        yield hub


if __name__ == "__main__":
    state = Path(sys.argv[1])
    with serving(pickle.loads(state.read_bytes())) as served:
        code = subprocess.call([*sys.argv[2:], "--env", f"GITHUB_API_URL={served.api}"])
    state.write_bytes(pickle.dumps(served))
    sys.exit(code)
