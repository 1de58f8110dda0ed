"""One owner installs the hooks, and only those that a watcher asks for."""

import re

import pytest
import torch
from conftest import REPOSITORY
from torch.optim import optimizer as optimizers

import reprodb
from reprodb.worker.watch import hooks


def hooked():
    """Whether a module's call, the start of a step and its end are each hooked."""
    return (
        torch.nn.Module.__call__ is not torch.nn.Module._wrapped_call_impl,
        bool(optimizers._global_optimizer_pre_hooks),
        bool(optimizers._global_optimizer_post_hooks),
    )


class Calls(hooks.Watcher):
    def __init__(self, name, heard):
        self.name, self.heard = name, heard

    def module_call(self, module, run, args, kwargs):
        self.heard.append(self.name)
        return run(*args, **kwargs)


class Steps(hooks.Watcher):
    count = 0

    def after_step(self, optimizer):
        self.count += 1


def test_only_what_a_watcher_overrides_is_hooked():
    steps = Steps()
    with hooks.installed(hooks.Watcher()):
        assert hooked() == (False, False, False)
    with hooks.installed(Calls("", [])):
        assert hooked() == (True, False, False)
    with hooks.installed(steps):
        assert hooked() == (False, False, True)
        torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()
    assert steps.count == 1


def test_an_exception_leaves_no_hook_behind():
    with pytest.raises(KeyError), hooks.installed(Calls("", [])), hooks.installed(Steps()):
        raise KeyError
    assert hooked() == (False, False, False)


def test_the_latest_watcher_is_the_outermost_and_can_step_aside():
    heard, module = [], torch.nn.Identity()
    first, second = Calls("first", heard), Calls("second", heard)
    with hooks.installed(first), hooks.installed(second):
        with hooks.without_module_calls(second):
            module(1)
        assert heard == ["first"]
        module(1)
    assert heard == ["first", "second", "first"]


def test_the_first_run_of_a_function_case_has_no_hook(project):
    seen = []

    def loss(output):
        seen.append(hooked())
        return output.sum()

    def case():
        model = torch.nn.Linear(2, 2)
        return reprodb.Case(model, torch.ones(2), loss, optimizer=torch.optim.Adam, steps=1)

    assert reprodb.record(case)
    assert seen[0] == (False, False, False)
    assert seen[1] == (True, False, True)


@pytest.mark.parametrize("words", [r'Module, "__call__"|Module\.__call__ =', "register_optimizer"])
def test_no_other_module_installs_them(words):
    worker = REPOSITORY / "reprodb" / "worker"
    owners = {p.name for p in worker.rglob("*.py") if re.search(words, p.read_text("utf-8"))}
    assert owners == {"hooks.py"}
