"""Well-known compiled code that opens a file by name is given that file's place in the copy.

None of this is needed to keep files safe where the kernel helps. It lets these functions work with
an absolute path, and read a file that has only a placeholder.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

from reprodb.guard import importing
from reprodb.guard.paths import Argument, Paths, Use, by_mode


def _by_flag(args: Sequence[Any], kwargs: dict[str, Any]) -> Use:
    return "read" if len(args) < 2 or args[1].startswith("r") else "write"


def _by_sharing(args: Sequence[Any], kwargs: dict[str, Any]) -> Use:
    is_shared = args[1] if len(args) > 1 else kwargs.get("shared")
    return "write" if is_shared else "read"


_FUNCTIONS = [
    ("torch._C", "PyTorchFileWriter.__init__", Argument(1, "", "empty")),
    ("torch._C", "PyTorchFileReader.__init__", Argument(1, "", "read")),
    ("torch._C", "ScriptModule.save", Argument(1, "filename", "empty")),
    ("torch._C", "ScriptFunction.save", Argument(1, "filename", "empty")),
    ("torch._C", "import_ir_module", Argument(1, "", "read")),
    ("torch._C._autograd", "_ProfilerResult.save", Argument(1, "", "empty")),
    ("torch", "UntypedStorage.from_file", Argument(0, "filename", _by_sharing)),
    ("torch", "from_file", Argument(0, "filename", _by_sharing)),
    ("safetensors", "serialize_file", Argument(1, "filename", "empty")),
    ("safetensors", "safe_open", Argument(0, "filename", "read")),
    ("tokenizers", "Tokenizer.save", Argument(1, "path", "empty")),
    ("tokenizers", "Tokenizer.from_file", Argument(0, "path", "read")),
    ("sentencepiece", "SentencePieceProcessor.LoadFromFile", Argument(1, "arg", "read")),
    ("h5py", "File.__init__", Argument(1, "name", by_mode(2))),
    ("pyarrow", "memory_map", Argument(0, "path", by_mode(1))),
    ("pyarrow", "input_stream", Argument(0, "source", "read")),
    ("dbm.gnu", "open", Argument(0, "", _by_flag)),
    ("dbm.ndbm", "open", Argument(0, "", _by_flag)),
    ("tempfile", "_mkstemp_inner", Argument(0, "dir", "write")),  # it keeps the real os.unlink
]


def install(paths: Paths) -> None:
    for module, name, argument in _FUNCTIONS:
        importing.replace(module, name, functools.partial(_translating, paths, argument))


def _translating(paths: Paths, argument: Argument, original: importing.Function) -> object:
    return paths.translating(original, argument)
