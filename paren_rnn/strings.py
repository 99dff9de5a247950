"""Encode, label and sample strings of parentheses.

This is the package's ground truth. It uses nothing from data_gen.py, where a reader may define
another task. It scores a network's predictions, and never feeds them.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from paren_rnn import MAX_STRING_LENGTH, InputError

PAD = 0
OPEN = 1
CLOSE = 2
QUOTES = "\"'\u2018\u2019\u201c\u201d"  # Word processors use the curly ones.
ONE_PER_LINE = "write one string on each line, as in (()())"
EXAMPLE_STRING = "(()(()))((((()))))())(()()"
CHUNK_BYTES = 10_000_000
TEST_LENGTHS = 4, 8, 16, 30, 60, 100, 300, 1_000, 3_000, 10_000
STRINGS_PER_KIND = 100

has_only_parentheses = re.compile(r"[()]*").fullmatch
_INVALID_CHARACTER = re.compile(rf"[^()\s{QUOTES}]")
_INNER_QUOTE = re.compile(rf"[()]\s*+([{QUOTES}])[\s{QUOTES}]*+[()]")
_TEXT_TO_TOKENS = bytes.maketrans(b"()", bytes([OPEN, CLOSE]))
_TOKENS_TO_TEXT = bytes.maketrans(bytes([OPEN, CLOSE]), b"()")


def normalize_string(text: str, location: str = "") -> str:
    """Remove white space and enclosing quotes. Reject any other character but parentheses."""
    if not has_only_parentheses(text):
        invalid = _INVALID_CHARACTER.search(text)
        if invalid:
            column = invalid.start() + 1
            raise InputError(f"{location}column {column}: {invalid[0]!r} is not a parenthesis")
        quote = _INNER_QUOTE.search(text)
        if quote:
            cause = "a quote stands between parentheses, as in a Python tuple"
            raise InputError(f"{location}column {quote.start(1) + 1}: {cause}: {ONE_PER_LINE}")
        text = re.sub(r"[^()]+", "", text)
    if len(text) > MAX_STRING_LENGTH:
        raise InputError(f"{location}the string is longer than {MAX_STRING_LENGTH:,} characters")
    return text


def split_into_chunks(strings: Iterable[str | None]) -> Iterator[list[str]]:
    """Group a stream into lists of bounded size. A None or an InputError flushes the list."""
    chunk: list[str] = []
    byte_count = 0
    try:
        for string in strings:
            if string is not None:
                chunk.append(string)
                byte_count += len(string) + 50  # A str object has about 50 bytes of overhead.
            if chunk and (string is None or byte_count > CHUNK_BYTES):
                yield chunk
                chunk = []
                byte_count = 0
    except InputError:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def get_lengths(strings: Sequence[str] | np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, strings), int, len(strings))


def encode_strings(strings: Sequence[str] | np.ndarray, length: int) -> np.ndarray:
    """Return padded tokens (count, length) for normalized strings."""
    text = np.array(strings, f"S{length}").tobytes()  # NumPy pads with zero bytes, which is PAD.
    tokens = np.frombuffer(text.translate(_TEXT_TO_TOKENS), np.int8, len(strings) * length)
    return tokens.reshape(len(strings), length)


def decode_tokens(tokens: np.ndarray) -> str:
    return tokens.astype(np.uint8).tobytes().translate(_TOKENS_TO_TEXT, bytes([PAD])).decode()


def compute_depths(tokens: np.ndarray) -> np.ndarray:
    """Return the number of open parentheses after each token, along the last axis."""
    steps = (tokens == OPEN).astype(np.int8) - (tokens == CLOSE)
    return steps.cumsum(axis=-1, dtype=np.int32)


def label_tokens(tokens: np.ndarray) -> np.ndarray:
    """Return whether each row of tokens is balanced."""
    depths = compute_depths(tokens)
    return (depths.min(axis=1) >= 0) & (depths[:, -1] == 0)


def label_strings(strings: Sequence[str]) -> np.ndarray:
    """Return whether each normalized string is balanced."""
    labels = np.empty(len(strings), bool)
    # Grouping the strings by a power of two keeps the padding small.
    _, exponents = np.frexp(get_lengths(strings))
    for exponent in np.unique(exponents).tolist():
        rows = np.flatnonzero(exponents == exponent)
        group = [strings[row] for row in rows.tolist()]
        labels[rows] = label_tokens(encode_strings(group, 2**exponent))
    return labels


def compare_with_labels(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return whether each probability of "balanced" is a correct prediction. NaN never is."""
    return np.where(labels, probabilities > 0.5, probabilities <= 0.5)


def sample_test_strings(length: int, count: int = STRINGS_PER_KIND) -> list[str]:
    """Return `count` strings of each kind, kind by kind. They are the same for every model."""
    strings = []
    for index, sample_tokens in enumerate(KINDS.values()):
        rng = np.random.default_rng([length, index])
        strings += [decode_tokens(sample_tokens(rng, length)) for _ in range(count)]
    return strings


def _sample_uniform(rng: np.random.Generator, length: int) -> np.ndarray:
    # Of the rotations of n "(" and n + 1 ")", exactly one is a balanced string and then ")".
    pair_count = length // 2
    tokens = rng.permutation(np.repeat([OPEN, CLOSE], [pair_count, pair_count + 1]))
    lowest_index = compute_depths(tokens).argmin()
    rotated = np.roll(tokens, -1 - lowest_index)
    return rotated[:-1]


def _sample_deep(rng: np.random.Generator, length: int) -> np.ndarray:
    outer_pair_count = int(rng.integers(max(1, length // 4), length // 2 + 1))
    inside = _sample_uniform(rng, length - 2 * outer_pair_count)
    return np.pad(inside, outer_pair_count, constant_values=(OPEN, CLOSE))


def _sample_flat(rng: np.random.Generator, length: int) -> np.ndarray:
    # Swapping a ")(" of "()()()" for "()" deepens the string, but never past 2.
    pairs = np.tile([OPEN, CLOSE], (length // 2 - 1, 1))
    inside = rng.permuted(pairs, axis=1).ravel()
    return np.pad(inside, 1, constant_values=(OPEN, CLOSE))


def _sample_flipped(rng: np.random.Generator, length: int) -> np.ndarray:
    tokens = _sample_uniform(rng, length)
    index = rng.integers(length)
    tokens[index] = CLOSE if tokens[index] == OPEN else OPEN
    return tokens


def _sample_wrong_order(rng: np.random.Generator, length: int) -> np.ndarray:
    index = 2 * int(rng.integers(length // 2))
    prefix = _sample_uniform(rng, index)
    suffix = _sample_uniform(rng, length - 2 - index)
    return np.concatenate([prefix, [CLOSE, OPEN], suffix])


def _sample_random(rng: np.random.Generator, length: int) -> np.ndarray:
    return rng.integers(OPEN, CLOSE + 1, length)


KINDS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "uniform": _sample_uniform,
    "deep": _sample_deep,
    "flat": _sample_flat,
    "flipped": _sample_flipped,
    "wrong_order": _sample_wrong_order,
    "random": _sample_random,
}
