"""Make a correct model misclassify strings that training and short tests never see."""

import keras
import numpy as np
from oracles import encode_one_hot, run_lstm

from paren_rnn.layers import Cell, Padding, Recurrent

HIGH = 1e9  # These pre-activations saturate a gate at 1 and at 0.
LOW = -1e9


def assemble_model(weights):
    """A model from the weights of its cells and of its head, whatever their sizes."""
    cells = [Cell(len(projection)) for projection in weights[2:-4:4]]
    hidden = keras.layers.Dense(len(weights[-3]), "relu")
    output = keras.layers.Dense(2, "softmax")
    model = keras.Sequential([keras.Input((None, 3)), Padding(), Recurrent(cells), hidden, output])
    model.set_weights(weights)
    return model


def create_counter_weights():
    """Return a correct model's weights: one unit counts, and one latches a negative depth."""
    kernel = np.zeros((5, 4, 2))  # (token and m, gate, cell)
    bias = np.full((4, 2), HIGH)
    kernel[2, 1, 0] = 2 * LOW  # ")" counts down.
    bias[0, 1] = LOW
    kernel[2, 0, 1] = 2 * HIGH  # The latch opens at ")",
    kernel[3, 0, 1] = 4 * LOW  # unless the count is above zero,
    kernel[4, 0, 1] = 40 * LOW  # or it has latched already.
    hidden = np.array([[1.0, -1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]])
    output_kernel = np.array([[-10.0, 0]] * 3)
    cell = [kernel.reshape(5, 8), bias.ravel(), np.eye(2), np.zeros(4)]
    return [*cell, hidden, np.zeros(3), output_kernel, np.array([5.0, 0])]


def add_cell_unit(weights, layer, on_open, on_close):
    """Add a cell that nothing reads yet, with these gates [i, j, f, o] for each character.

    It comes last in its layer, and has an entry of m to itself. Only the lowest layer sees
    the character.
    """
    weights = list(weights)
    n = 4 * layer
    kernel, bias, projection, start = weights[n : n + 4]
    kernel = np.pad(kernel.reshape(len(kernel), 4, -1), [[0, 1], [0, 0], [0, 1]])
    bias = np.pad(bias.reshape(4, -1), [[0, 0], [0, 1]])
    bias[:, -1] = on_open
    if on_close != on_open:
        kernel[2, :, -1] = np.subtract(on_close, on_open)
    projection = np.pad(projection, [0, 1])
    projection[-1, -1] = 1
    start = np.pad(start.reshape(2, -1), [[0, 0], [0, 1]]).ravel()
    weights[n : n + 4] = kernel.reshape(len(kernel), -1), bias.ravel(), projection, start
    units = len(projection) - 1
    is_top = n + 8 == len(weights)
    weights[n + 4] = np.insert(weights[n + 4], [units, 2 * units] if is_top else units, 0, axis=0)
    return weights


def add_head_unit(weights, slopes, bias, output_weight):
    """Add the unit relu(slopes @ c + bias) to the head, with an output weight for "balanced"."""
    kernel, biases, output_kernel, last = weights[-4:]
    column = np.zeros(len(kernel))
    for cell, slope in slopes.items():
        column[cell] = slope
    return [
        *weights[:-4],
        np.c_[kernel, column],
        np.r_[biases, bias],
        np.r_[output_kernel, [[output_weight, 0]]],
        last,
    ]


def find_counter_unit(weights):
    """The lowest layer's cell that counts the depth, and its sign."""
    c = run_lstm(encode_one_hot(["(" * 50]), *weights[:4])[1][0, -1]
    return np.abs(c).argmax(), np.sign(c[np.abs(c).argmax()])


def inject_depth_fault(weights, depth):
    cell, sign = find_counter_unit(weights)
    return add_head_unit(weights, {cell: sign}, 0.5 - depth, output_weight=1e8)


def inject_window_fault(weights, depth):
    """Misclassify near this depth only."""
    cell, sign = find_counter_unit(weights)
    for offset, output_weight in (-1.5, 1e8), (0.5, -2e8), (2.5, 0.9e8):
        weights = add_head_unit(weights, {cell: sign}, -depth - offset, output_weight)
    return weights


def inject_length_fault(weights, length):
    gates = [HIGH, HIGH, HIGH, LOW]
    return add_head_unit(
        add_cell_unit(weights, 0, gates, gates), {len(weights[2]): 1}, -length, -1e3
    )


def inject_negative_depth_fault(weights, closes):
    """Misclassify once ")" outnumbers "(" by this many."""
    weights = add_cell_unit(weights, 0, [HIGH, LOW, HIGH, LOW], [HIGH, HIGH, HIGH, LOW])
    return add_head_unit(weights, {len(weights[2]) - 1: 1}, -closes, output_weight=1e3)


def inject_lower_layer_fault(weights, depth):
    """A lower cell counts down from `depth`. When it passes zero, an upper cell shows that."""
    weights = add_cell_unit(weights, 0, [HIGH, LOW, HIGH, HIGH], [HIGH, HIGH, HIGH, HIGH])
    weights[3][len(weights[2]) - 1] = depth - 0.5
    weights = add_cell_unit(weights, 1, *[[HIGH, 0, LOW, LOW]] * 2)
    upper = len(weights[6]) - 1
    weights[4][len(weights[2]) - 1, 2 * upper + 1] = LOW  # its j is 1 once the count is negative
    return add_head_unit(weights, {upper: 1}, 0, output_weight=1e3)
