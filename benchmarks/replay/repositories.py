"""The repositories, and the rule that chooses their commits."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

CASES = Path(__file__).parent / "cases"


class Repository(NamedTuple):
    """Replayed are the first-parent commits in `after..until` that touch one of `models`."""

    github: str
    after: str
    until: str
    models: tuple[str, ...]
    code: str  # the file or package that the cases import
    cases: Path
    feed_forward: str  # a pattern for the call of a block's feed-forward layer, for a slip


REPOSITORIES = {
    # The first three are replayed from the commit that added the model.
    "nanoGPT": Repository(
        "karpathy/nanoGPT",
        after="fe8042867ca499aef1df0d6c2606aabae3124b26",
        until="3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
        models=("model.py",),
        code="model.py",
        cases=CASES / "nanogpt.py",
        feed_forward=r"self\.mlp\(self\.ln_2\(x\)\)",
    ),
    "minGPT": Repository(
        "karpathy/minGPT",
        after="0d9d098cd208a0de1e7a456d62462c8ce352136b",
        until="37baab71b9abea1b76ab957409a1cc2fbfba8a26",
        models=("mingpt/model.py",),
        code="mingpt",
        cases=CASES / "mingpt.py",
        feed_forward=r"self\.mlpf?\(self\.ln_?2\(x\)\)",
    ),
    "vit-pytorch": Repository(
        "lucidrains/vit-pytorch",
        after="ee8088b3ea8e055f4e3e0ffa92fd7ba1360d2559",
        until="69d24fe9e3024c0d4b02761123b8583a24ebed1e",
        models=("vit_pytorch/vit_pytorch.py", "vit_pytorch/vit.py", "vit_pytorch/simple_vit.py"),
        code="vit_pytorch",
        cases=CASES / "vit.py",
        feed_forward=r"return self\.net\(x\)",
    ),
    # The year 2023.
    "x-transformers": Repository(
        "lucidrains/x-transformers",
        after="b0237b01e96f73459c66beef6d41b59fb17de612",
        until="a549c55ef9cf5c56fc5cfbb39bfa41ed8ebaf2b4",
        models=("x_transformers/x_transformers.py", "x_transformers/attend.py"),
        code="x_transformers",
        cases=CASES / "xtransformers.py",
        feed_forward=r"return self\.ff\(x\)",
    ),
}
