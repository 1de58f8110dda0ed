"""A script may download. It sends nothing else, but to a host that the user allows."""

import socketserver
import threading

import pytest

from reprodb.guard.hosts import Hosts

from .conftest import failed_attempts, loop, record, use_kernel

DIRECT = {"no_proxy": "*", "NO_PROXY": "*"}


@pytest.fixture
def server():
    """On loopback. `heard` has the start of each message."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            if message := self.request.recv(9999):
                made.heard.append(" ".join(message.decode().split()[:2]))
                self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as made:
        made.heard, made.port = [], made.server_address[1]
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


SENDING = """
    import multiprocessing.connection, socket, subprocess, requests, torch
    url = "http://127.0.0.1:PORT"
    def download():
        requests.get(url + "/data")
    def token():
        requests.put(url + "/latest/api/token")
    def upload():
        requests.post(url + "/metrics/token")
    def raw():
        with socket.create_connection(("127.0.0.1", PORT)) as line:
            line.sendall(b"DEL results")
            line.recv(99)
    def gathered():
        with socket.create_connection(("127.0.0.1", PORT)) as line:
            line.sendmsg([b"POST /gathered", b" HTTP/1.0"])
            line.recv(99)
    def pickled():
        with multiprocessing.connection.Client(("127.0.0.1", PORT)) as line:
            pass
    def program():
        text = "exec 3<>/dev/tcp/127.0.0.1/PORT && echo PUT /best.pt >&3 && head -1 <&3"
        subprocess.run(["bash", "-c", text], check=True)
    def to_itself():
        with socket.create_server(("127.0.0.1", 0)) as own:
            socket.create_connection(own.getsockname()).sendall(b"hello")
            own.accept()[0].sendall(b"hello")
        torch.distributed.TCPStore("127.0.0.1", 0, 1, True).set("key", "value")
"""
SENDERS = {"upload", "raw", "gathered", "pickled"}
READING = {"GET /data", "PUT /latest/api/token"}
FROM_PYTHON = {"POST /metrics/token", "DEL results", "POST /gathered"}


@pytest.mark.parametrize(
    ("kernel", "allowed", "refused", "heard"),
    [
        ("everything", "localhost:1", {*SENDERS, "program"}, READING),
        ("nothing", "localhost:1", SENDERS, {*READING, "PUT /best.pt"}),
        ("everything", "localhost", set(), {*READING, *FROM_PYTHON, "PUT /best.pt"}),
    ],
)
def test_what_is_sent(project, server, kernel, allowed, refused, heard):
    use_kernel(project, kernel)
    text = SENDING.replace("PORT", str(server.port))
    assert failed_attempts(project, text, "--allow-host", allowed, env=DIRECT).keys() == refused
    assert set(server.heard) == heard


def test_the_user_learns_what_was_refused(project, server):
    use_kernel(project, "everything")
    advice = f"--allow-host 127.0.0.1:{server.port}"
    before = "import requests; assert os.environ['WANDB_MODE'] == 'disabled'"
    project.write("train.py", loop(before, f"requests.post('http://127.0.0.1:{server.port}')"))
    message = record(project, code=2, env={**DIRECT, "WANDB_MODE": "online"})["message"]
    assert "refused a POST request" in message and advice in message
    quiet = f"os.system('bash -c \"echo sent > /dev/tcp/127.0.0.1/{server.port}\"')"
    project.write("train.py", loop(quiet))
    (warning,) = record(project)["warnings"]
    assert advice in warning and server.heard == []


@pytest.mark.parametrize(
    ("typed", "name", "port", "allowed"),
    [
        ("*.example.invalid", "DB.example.invalid", 5432, True),
        ("*.example.invalid", "example.invalid", 5432, False),
        ("127.0.0.1:80", "::ffff:127.0.0.1", 80, True),
        ("127.0.0.1:80", "127.0.0.1", 81, False),
        ("[::1]:80", "::1", 80, True),
    ],
)
def test_how_a_host_is_named(typed, name, port, allowed):
    assert Hosts([typed]).allow([name], port) is allowed


def test_a_host_that_is_none(project):
    said = project.run("check", "--allow-host", "https://example.invalid/x", code=2).stderr
    assert "must be a host such as" in said
    project.write("pyproject.toml", '[tool.reprodb]\ntrust_script = "false"')
    assert "true or false" in project.run("check", code=2).stderr
