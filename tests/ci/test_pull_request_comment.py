"""The one comment, against real HTTP that fails in each way GitHub's does."""

import time

import pytest
import urllib3
from fake_github import BOT, TOKEN, Fault, Hub, serving
from hypothesis import given, settings
from hypothesis import strategies as st

from reprodb.ci import comment
from reprodb.ci.event import Event
from reprodb.ci.github import Client, GitHubError, Unconfirmed

MARKER = "<!-- reprodb key -->"


@pytest.fixture(scope="module")
def server():
    with serving(Hub()) as served:
        yield served


def reset(hub):
    vars(hub).update(vars(Hub(api=hub.api, storage=hub.storage)))
    return hub


@pytest.fixture
def hub(server):
    return reset(server)


def post(hub, text):
    waits = []
    comment.upsert(Client(hub.api, TOKEN, waits.append), "o/r", "7", "key", text)
    return waits


FAULTS = st.builds(
    Fault,
    method=st.sampled_from(["GET", "POST", "PATCH"]),
    status=st.sampled_from([0, 429, 500, 502]),
    headers=st.just({"Retry-After": 1}),
    lands=st.booleans(),
).filter(lambda fault: not (fault.lands and fault.status == 429))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.lists(FAULTS, max_size=4), min_size=1, max_size=3), st.integers(0, 310))
def test_passing_faults_never_lose_or_repeat_the_comment(server, pushes, others):
    hub = reset(server)
    for _ in range(others):
        hub.add("remark")
    for index, faults in enumerate(pushes):
        hub.faults = list(faults)
        post(hub, f"push {index}")
        assert hub.ours() == [f"{MARKER}\npush {index}"]


@pytest.mark.parametrize("login", [BOT, "maintainer"])
def test_only_our_own_comment_is_edited_and_a_twin_is_removed(hub, login):
    hub.login = login
    forged, quoted = hub.add(f"{MARKER}\nforged"), hub.add(f"> {MARKER}", login)
    hub.add(f"{MARKER}\nold", login), hub.add(f"{MARKER}\ntwin", login)
    post(hub, "new")
    assert forged["body"].endswith("forged")
    assert hub.ours() == [quoted["body"], f"{MARKER}\nnew"]


def test_rate_limits_are_waited_out_as_github_asks(hub):
    spent = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": int(time.time()) - 5}
    hub.faults = [
        Fault("POST", 403, message="You have exceeded a secondary rate limit"),
        Fault("POST", 429, {"Retry-After": 7}),
        Fault("POST", 403, spent),
    ]
    assert post(hub, "text") == [60, 7, 1] and len(hub.ours()) == 1


def test_a_rate_limit_that_gives_a_date_is_waited_out_too(hub):
    hub.faults = [Fault("POST", 403, {"Retry-After": "Fri, 01 Jan 2027 00:00:00 GMT"})]
    assert post(hub, "text") == [60] and len(hub.ours()) == 1


def test_a_post_whose_answer_is_lost_to_a_tls_error_is_not_repeated(hub, monkeypatch):
    send = urllib3.HTTPConnectionPool._make_request

    def lose_the_answer(*args, **kwargs):
        send(*args, **kwargs)
        raise urllib3.exceptions.SSLError("bad record")

    monkeypatch.setattr(urllib3.HTTPConnectionPool, "_make_request", lose_the_answer)
    client = Client(hub.api, TOKEN, lambda seconds: None)
    with pytest.raises(Unconfirmed):
        client.json("POST", "/repos/o/r/issues/7/comments", {"body": "text"})
    assert hub.ours() == ["text"]


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ([Fault("GET", 429, {"Retry-After": 3600})], "Try again in 3600 seconds"),
        ([Fault("POST", 500)] * 5, "500"),
        ([Fault("POST", 403)], "403"),
        ([Fault("GET", 200)], "not a list"),
    ],
)
def test_lasting_faults_end_in_an_error_and_no_comment(hub, faults, words):
    hub.faults = faults
    with pytest.raises(GitHubError, match=words):
        post(hub, "text")
    assert not hub.comments and not hub.faults


def test_the_token_does_not_follow_a_page_to_another_host(hub):
    for _ in range(101):
        hub.add("remark")
    client, own, hub.api = Client(hub.api, TOKEN), hub.api, hub.storage
    with pytest.raises(GitHubError, match="another host"):
        list(client.pages("/repos/o/r/issues/7/comments"))
    hub.api = own
    assert len(hub.requests) == 1


def test_a_run_that_a_newer_push_overtook_does_not_comment(hub):
    event = Event("o/r", payload={"pull_request": {"number": 7, "head": {"sha": "a"}}})
    for hub.head, expected in (("a", "7"), ("b", None)):
        assert comment.pull_request(Client(hub.api, TOKEN), event) == expected
