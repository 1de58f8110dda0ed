"""A tensor's id as data, and as the text that is stored."""

import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprodb.schema.records import source_hash
from reprodb.schema.tensor_ids import Kind, parse_id

PIECES = st.sampled_from(
    [*(k.value for k in Kind), ".", "[rank 1]", "[rank 01]", "[unmasked]", "\n"]
)


@pytest.mark.parametrize(
    ("text", "kind", "path", "rank", "unmasked"),
    [
        ("output", Kind.OUTPUT, "", None, False),
        ("output.logits[unmasked]", Kind.OUTPUT, "logits", None, True),
        ("loss[rank 2]", Kind.LOSS, "", 2, False),
        ("grad.input.0", Kind.INPUT_GRAD, "0", None, False),
        ("grad.input", Kind.PARAM_GRAD, "input", None, False),
        ("grad.inputs.weight", Kind.PARAM_GRAD, "inputs.weight", None, False),
        ("grad.unnamed.3", Kind.UNNAMED_GRAD, "3", None, False),
        ("outputs.a", Kind.UNKNOWN, "outputs.a", None, False),
    ],
)
def test_a_stored_name_gives_its_parts(text, kind, path, rank, unmasked):
    found = parse_id(text)
    for each in (found, copy.deepcopy(found), pickle.loads(pickle.dumps(found))):
        assert (each.kind, each.path, each.rank, each.unmasked) == (kind, path, rank, unmasked)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(PIECES | st.text(max_size=2), max_size=6).map("".join))
def test_any_name_is_stored_as_it_was_read(text):
    assert parse_id(text) == text


def test_the_source_hash_drops_a_byte_order_mark_and_nothing_else():
    assert source_hash(b"\xef\xbb\xbfa\r\n") == source_hash(b"a\n")
    assert source_hash(b"\xbf\xefa\n") != source_hash(b"a\n")
