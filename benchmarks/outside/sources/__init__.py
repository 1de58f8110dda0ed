"""Where the cases come from. Each source has a module here, which imports its library.

Such a module has `ENTRIES`, a collection of names, and `samples(entry)`, which yields one or more
pairs of a model and its inputs. It may have `UNDEFINED`, the reason for each entry whose results
are arbitrary.
"""

from typing import NamedTuple


class Source(NamedTuple):
    module: str
    vision: bool = False  # needs torchvision, which is built for one release of torch


SOURCES = {
    "op_db": Source("torch_operators"),
    "module_db": Source("torch_modules"),
    "transformers": Source("transformers_models"),
    "diffusers": Source("diffusers_models"),
    "peft": Source("peft_adapters"),
    "timm": Source("timm_models", vision=True),
    "torchvision": Source("torchvision_models", vision=True),
}
