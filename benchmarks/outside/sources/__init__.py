"""Where the cases come from. Each source has a module here, which imports its library.

Such a module has `ENTRIES`, a collection of names, and `samples(entry)`, which yields one or more
pairs of a model and its inputs. It may have `UNDEFINED`, the reason for each entry whose results
are arbitrary.
"""

from typing import NamedTuple


class Source(NamedTuple):
    module: str
    # Cases in one project. Each command pays once for the imports, and more for a long case file.
    shard: int
    vision: bool = False  # needs torchvision, which is built for one release of torch


SOURCES = {
    "op_db": Source("torch_operators", 180),
    "module_db": Source("torch_modules", 180),
    "transformers": Source("transformers_models", 70),
    "diffusers": Source("diffusers_models", 70),
    "peft": Source("peft_adapters", 70),
    "timm": Source("timm_models", 70, vision=True),
    "torchvision": Source("torchvision_models", 70, vision=True),
}
