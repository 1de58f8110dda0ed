"""Which steps `breaks` reports, and when it is certain."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import analysed, blamed, run

from reprodb.errors import ReprodbError
from reprodb.history import releases

TORCH = ["2.4.1", "2.9.1", "2.10.0", "2.13.0"]
CHOICES = {
    "torch": TORCH,
    "gpu": ["A100", "H100", "T4"],
    "cuda": ["11.8", "12.4"],
    "cudnn": ["8.9.2", "9.1.0", "9.10.2"],
    "driver": ["535.54", "570.86"],
    "cudnn_tf32": [True, False],
    "sdp_cudnn": [True, False],
    "threads": [1, 2, 16],
    "python": ["3.11.9", "3.13.1"],
    "code": ["a", "b", "c"],
    "weights": [0, 1],
}
CAPABILITY = {"A100": "8.0", "H100": "9.0", "T4": "7.5"}


def planted(seed):
    """A history, and the hidden rule that gave each run its bits."""
    rng = random.Random(seed)

    def condition():  # on two facts at once, it is an interaction
        keys = rng.sample(list(CHOICES), rng.choice([1, 1, 2]))
        allowed = {k: rng.sample(CHOICES[k], rng.randrange(1, len(CHOICES[k]))) for k in keys}
        return lambda world: all(world[key] in values for key, values in allowed.items())

    causes = [condition() for _ in range(rng.randrange(4))]
    racy = condition() if rng.random() < 0.3 else lambda world: False

    def truth(world):
        return sum(2**index for index, cause in enumerate(causes) if cause(world))

    worlds = [{key: rng.choice(values) for key, values in CHOICES.items()}]
    for _ in range(rng.randrange(1, 25)):
        moved = rng.sample(list(CHOICES), rng.choice([0, 1, 1, 1, 2, 3]))  # several: confounded
        worlds.append({**rng.choice(worlds), **{key: rng.choice(CHOICES[key]) for key in moved}})
    rng.shuffle(worlds)
    records = {}
    for number, world in enumerate(worlds):
        facts = {**world, "device": "cuda", "gpu_capability": CAPABILITY[world["gpu"]]}
        repeats = None if rng.random() < 0.2 else not racy(world)
        record = run(100 + number if racy(world) else truth(world), repeats=repeats, **facts)
        records[record.id] = record, world
    return records, truth, racy


def test_certain_is_never_wrong():
    totals = {True: 0, False: 0}

    @settings(max_examples=600, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 2**32))
    def check(seed):
        records, truth, racy = planted(seed)
        answer = analysed(*(record for record, _ in records.values()))
        for item in answer["breaks"]:
            totals[item["certain"]] += 1
            old, new = (records[item[side]["id"]][1] for side in ("from", "to"))
            assert bool(item["next_run"]) != item["certain"]
            if not item["certain"]:
                continue
            (fact,) = item["changes"]
            step = {fact: new[fact]}
            if fact == "torch":  # with the libraries it ships, and the default that 2.5 changed
                step.update(cuda=new["cuda"], cudnn=new["cudnn"])
                if all(w["sdp_cudnn"] == (w["torch"] != "2.4.1") for w in (old, new)):
                    step.update(sdp_cudnn=new["sdp_cudnn"])
            assert {**old, **step} == new
            assert truth({**old, **step}) != truth(old)
            assert not racy(old) and not racy(new)
        if not any(racy(world) for _, world in records.values()):
            assert not answer["nondeterministic"]
            assert bool(answer["breaks"]) == (len({truth(w) for _, w in records.values()}) > 1)

    check()
    assert min(totals.values()) > 100, totals


@pytest.mark.parametrize("fact", [key for key in CHOICES if key != "sdp_cudnn"])
def test_a_full_matrix_names_the_planted_cause_alone(fact):
    axes = {key: CHOICES[key][:2] for key in (fact, "gpu", "cudnn", "threads")}
    worlds = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    found = blamed(*(run(world[fact] == axes[fact][0], **world) for world in worlds))
    assert [(list(changes), certain) for changes, certain in found] == [([fact], True)]


def test_steps_join_neighbouring_versions_in_whatever_order_they_were_saved():
    for order in itertools.permutations(TORCH):
        found = blamed(*(run(release in TORCH[2:], torch=release) for release in order))
        assert found == [({"torch": ["2.9.1", "2.10.0"]}, True)]


def test_another_python_on_the_way_does_not_make_a_step_skip_a_release():
    history = run(0, python="3.11"), run(0, torch="2.6.0", python="3.12")
    found = blamed(*history, run(1, torch="2.7.1", python="3.11"))
    assert found == [({"torch": ["2.6.0", "2.7.1"], "python": ["3.12", "3.11"]}, False)]


def test_bundled_libraries_are_part_of_the_torch_step():
    (item,) = analysed(run(0, cudnn="8.9"), run(1, torch="2.6.0", cudnn="9.1"))["breaks"]
    assert item["certain"] and list(item["changes"]) == ["torch"]
    assert item["bundled"] == {"cudnn": ["8.9", "9.1"]}


def test_a_library_swapped_within_a_release_clears_the_upgrade():
    upgraded = run(0, torch="2.6.0", cudnn="8.9"), run(1, torch="2.6.0", cudnn="9.1")
    assert blamed(run(0, cudnn="8.9"), *upgraded) == [({"cudnn": ["8.9", "9.1"]}, True)]


@pytest.mark.parametrize("also", [{"code": "b"}, {"weights": 1}, {"threads": 2}])
def test_the_suggested_run_decides_between_two_suspects(also):
    history = [run(0), run(1, torch="2.6.0", **also)]
    (item,) = analysed(*history)["breaks"]
    assert set(item["changes"]) == {"torch", *also} and not item["certain"]
    assert item["next_run"]["like"] == history[0].id
    (tried,) = item["next_run"]["with"]
    between = {tried: {"torch": "2.6.0", **also}[tried]}
    for bits, cause in ((1, {tried}), (0, set(item["changes"]) - {tried})):
        ((changes, certain),) = blamed(*history, run(bits, **between))
        assert certain and set(changes) == cause


def test_a_case_must_be_seen_to_repeat():
    history = run(0), run(1, threads=2, repeats=None)
    assert blamed(*history) == [({"threads": [1, 2]}, False)]
    assert blamed(*history, run(1, threads=2, repeats=None)) == [({"threads": [1, 2]}, True)]


def test_unhashed_code_is_never_ruled_out():
    assert blamed(run(0, code=""), run(1, code="", threads=2)) == [({"threads": [1, 2]}, False)]


@pytest.mark.parametrize("noise", [[{"repeats": False}], [{}, {}]])
def test_a_case_that_differs_from_itself_blames_nothing(noise):
    answer = analysed(run(0), *(run(i + 1, threads=2, **how) for i, how in enumerate(noise)))
    assert not answer["breaks"] and not answer["safe"]
    assert answer["nondeterministic"][0]["environments"] == ["torch 2.5.1, AVX2, 2 threads"]


def test_lucky_repeats_in_other_releases_do_not_blame_torch():
    assert not blamed(run(0, repeats=False), run(1, torch="2.6.0"), run(2, torch="2.7.1"))


def test_noise_in_older_code_does_not_taint_its_fix():
    fixed = run(1, code="b"), run(2, code="b", threads=2)
    assert blamed(run(0, repeats=False), *fixed) == [({"threads": [1, 2]}, True)]


def test_a_change_that_reverts_says_what_it_undid():
    first, second = analysed(*map(lambda b, t: run(b, torch=t), [0, 1, 1, 0], TORCH))["breaks"]
    assert first["reverts"] is None
    assert second["reverts"] == {"changes": first["changes"], "verdict": "identical"}


def test_an_interaction_is_not_called_safe_and_names_its_condition():
    worlds = itertools.product(["A100", "H100"], ["8.9", "9.1"])
    answer = analysed(*(run((g, c) == ("H100", "9.1"), gpu=g, cudnn=c) for g, c in worlds))
    assert not answer["safe"]
    conditions = {next(iter(item["changes"])): item["only_with"] for item in answer["breaks"]}
    assert conditions == {"cudnn": {"gpu": "H100"}, "gpu": {"cudnn": "9.1"}}


def test_a_break_seen_at_many_commits_is_listed_once():
    history = (run(t, code=c, threads=t) for c in "abc" for t in (1, 2))
    (item,) = analysed(*history)["breaks"]
    assert item["seen"] == 3


def test_a_range_takes_in_every_patch_of_its_ends():
    span = releases.span("2.5..2.13")
    assert all(r in span for r in ("2.5.0", "2.9.1", "2.13.2.post104", "2.13.0a0+git1"))
    assert not any(r in span for r in ("2.4.1", "2.14.0", None))
    for text in ("", "..", "2.13..2.5", "two", "2.5...2.6", "2.5 2.6", "2.5,"):
        with pytest.raises(ReprodbError):
            releases.spans(text)


@pytest.mark.parametrize(
    ("text", "found", "gaps"),
    [
        ("2.9..2.10,2.3.0", "2.3.0 2.9.1 2.10.0", []),
        ("2.9.0..", "2.9.0 2.9.1 2.10.0", []),
        ("2.9..2.16", "2.9.1 2.10.0", ["2.9..2.16 is cut to 2.9.1..2.10.0"]),
        ("1.13..2.8", "2.6.0", ["1.13..2.8 is cut to 2.6.0"]),
        ("..2.9.0", "2.6.0 2.9.0", ["..2.9.0 lacks 2.7, 2.8"]),
        ("2.6,9.9", "2.6.0", ["9.9 is left out"]),
    ],
)
def test_a_range_means_the_last_patches_and_says_what_it_lacks(text, found, gaps):
    available = ["2.11.0rc1", "2.10.0+cpu", "2.9.1", "2.9.0", "2.6.0", "2.0.1"]
    spans = releases.spans(text)
    assert releases.listed(spans, available) == found.split()
    assert [gap for span in spans for gap in span.gaps(found.split())] == gaps


@pytest.mark.parametrize(
    ("other", "advice"),
    [
        ({"threads": 2, "code": "b"}, "reprodb check"),
        ({"threads": 2, "deterministic": True}, "reprodb check"),
        ({"threads": 2, "weights": 1}, "reprodb diff"),
    ],
)
def test_the_suggested_command_cannot_repeat_a_known_run(other, advice):
    (item,) = analysed(run(0, deterministic=False), run(1, **{"deterministic": False, **other}))[
        "breaks"
    ]
    command = item["next_run"]["command"]
    assert command.startswith(advice)
    if "diff" not in advice:
        wanted = {
            k: item["next_run"]["with"].get(k, old) for k, (old, _) in item["changes"].items()
        }
        assert all(f"--set={k}={v}" in command for k, v in wanted.items() if k != "code")
