"""Independent references: nothing here calls the code under test."""

import itertools

import numpy as np


def is_balanced(text):
    while "()" in text:
        text = text.replace("()", "")
    return not text


def list_strings(length):
    return ["".join(characters) for characters in itertools.product("()", repeat=length)]


def encode_one_hot(strings, length=0):
    length = max(length, *map(len, strings))
    tokens = [[" ()".index(c) for c in string.ljust(length)] for string in strings]
    return np.eye(3, dtype=np.float32)[np.array(tokens, int).reshape(len(strings), length)]


def run_lstm(sequences, kernel, bias, projection, start, dtype=np.float64):
    """The specification's cell. Returns the gates, c and m after each position."""
    c, m = np.split(np.tile(start.astype(dtype), (len(sequences), 1)), 2, axis=1)
    history = []
    for x in np.swapaxes(sequences, 0, 1).astype(dtype):
        gates = np.hstack([x, m]) @ kernel.astype(dtype) + bias
        i, j, f, o = np.split(gates, 4, axis=1)
        c = compute_sigmoid(f + 1) * c + compute_sigmoid(i) * np.tanh(j)
        m = (compute_sigmoid(o) * np.tanh(c)) @ projection.astype(dtype)
        history.append((gates, c, m))
    return [np.stack(part, axis=1) for part in zip(*history, strict=True)]


def compute_sigmoid(x):
    return 0.5 * np.tanh(0.5 * x) + 0.5


def predict_with_keras(model, strings, length=0):
    return model.predict(encode_one_hot(strings, length), batch_size=4096, verbose=0)[:, 0]
