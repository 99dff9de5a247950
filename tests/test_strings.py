import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import is_balanced

import data_gen
from paren_rnn import MAX_STRING_LENGTH
from paren_rnn.strings import KINDS, label_strings, sample_test_strings, split_into_chunks


def sample_by_kind(length, count):
    groups = itertools.batched(sample_test_strings(length, count), count, strict=True)
    return dict(zip(KINDS, groups, strict=True))


@given(st.lists(st.text("()", max_size=40)))
def test_labels_match_the_oracle(strings):
    assert label_strings(strings).tolist() == list(map(is_balanced, strings))


@pytest.mark.parametrize("length", [2, 8, 100])
def test_each_kind_has_its_documented_properties(length):
    strings = sample_by_kind(length, 20)

    def compute_max_depths(kind):
        return [data_gen.depths(data_gen.to_tokens(each)).max() for each in strings[kind]]

    assert {len(string) for group in strings.values() for string in group} == {length}
    assert all(map(is_balanced, strings["uniform"] + strings["deep"] + strings["flat"]))
    assert not any(map(is_balanced, strings["flipped"] + strings["wrong_order"]))
    assert min(compute_max_depths("deep")) >= length // 4
    assert max(compute_max_depths("flat")) <= 2
    assert {abs(each.count("(") - each.count(")")) for each in strings["flipped"]} == {2}
    assert {each.count("(") for each in strings["wrong_order"]} == {length // 2}


def test_uniform_strings_are_uniform():
    _, counts = np.unique(sample_by_kind(8, 2_800)["uniform"], return_counts=True)
    assert len(counts) == 14
    assert np.abs(counts - 200).max() < 50


def test_an_infinite_stream_is_split_into_bounded_chunks():
    assert len(next(split_into_chunks(itertools.repeat("()")))) < 200_000
    assert len(next(split_into_chunks(itertools.repeat("(" * MAX_STRING_LENGTH)))) <= 10
