"""What makes a network count: its initial weights, gate noise, a cell penalty, and hardening.

docs/counting.md explains why each helps, and training.py shows when each is applied.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from paren_rnn.architecture import find_recurrent_layers
from paren_rnn.layers import Cell, Recurrent, State
from paren_rnn.recipes import DEFAULT_UNITS, Recipe

WARMUP_INTERVAL = 100  # Noise and penalty rise once in this many epochs.
HARDENING_SCALE = 2.0**30  # A power of two scales a float without rounding it.
NOISE_WINDOW_COUNT = 1_024
NOISE_OFFSET_COUNT = 16_381  # This is prime, so that batches start at every offset in turn.


def initialize_cells(model: keras.Model, recipe: Recipe) -> None:
    """Start the cells near to counters: they keep their c, and add -1 or 1 for each token."""
    if recipe.token_scale == recipe.value_scale == 1 and recipe.forget_start == 0:
        return
    for layer in find_recurrent_layers(model):
        is_trained = all(weight.any() for weight in layer.get_weights())  # A new bias is zero.
        if is_trained:
            continue
        lowest = layer.cells[0]
        if lowest.input_gain is None:
            gate_gain = _compute_gain(recipe.token_scale, lowest.units)
            candidate_gain = _compute_gain(
                max(recipe.token_scale, recipe.value_scale), lowest.units
            )
            gains = [gate_gain, candidate_gain, gate_gain, gate_gain]  # These are for i, j, f, o.
            lowest.scale_input_weights(np.repeat(gains, lowest.units))
        for cell in layer.cells:
            cell.bias.assign_add(np.repeat([0, 0, recipe.forget_start, 0], cell.units))


def _compute_gain(scale: float, units: int) -> float:
    """Scaled token weights keep their size at any width, since the noise keeps its size too."""
    if scale == 1:
        return 1
    row_count = 3 + units
    default_row_count = 3 + DEFAULT_UNITS
    return scale * math.sqrt(row_count / default_row_count)


class GateRegularizer:
    """Noise drives the gates into saturation, and an L1 penalty on c silences unused units."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        # As variables, these can change after the training step has been compiled.
        self._noise_stddev = tf.Variable(0.0)
        self._penalty_weight = tf.Variable(0.0)

    def update_schedule(self, epochs_in_attempt: int) -> None:
        """Raise noise and penalty in steps, so that the network can learn first."""
        recipe = self._recipe
        interval_end = (epochs_in_attempt // WARMUP_INTERVAL + 1) * WARMUP_INTERVAL
        fraction = min(1, interval_end / max(recipe.ramp_epochs, 1))
        self._noise_stddev.assign(fraction * recipe.gate_noise)
        self._penalty_weight.assign(fraction * recipe.cell_penalty)

    def create_noise_source(self, layer: Recurrent, batch_size: int) -> Callable:
        """Return a function from a position to each cell's noise (4 * units, batch)."""
        seeds = layer.seed_generator
        tables = [NoiseTable(4 * cell.units, batch_size, seeds) for cell in layer.cells]
        return lambda t: [self._noise_stddev * table.get_window(t) for table in tables]

    def compute_penalty(self, states: list[State]) -> tf.Tensor:
        """Return the weighted sum of |c| over all units, for the mean string at one position."""
        c = tf.concat([c for c, _ in states], axis=0)  # (units of all layers, batch)
        norms = tf.reduce_sum(tf.abs(c), axis=0)
        return self._penalty_weight * tf.cast(tf.reduce_mean(norms), tf.float32)


@contextmanager
def attach_regularizer(model: keras.Model, recipe: Recipe) -> Iterator[GateRegularizer]:
    """Inside this block, the model's `Recurrent` layers apply noise and penalty when training."""
    regularizer = GateRegularizer(recipe)
    is_needed = recipe.gate_noise or recipe.cell_penalty
    layers = find_recurrent_layers(model) if is_needed else []
    for layer in layers:
        layer.gate_regularizer = regularizer
    try:
        yield regularizer
    finally:
        for layer in layers:
            layer.gate_regularizer = None


class NoiseTable:
    """Standard normal noise (rows, columns) for each position of one batch.

    Fresh samples would cost ten times as much as the step. So each position gets a window of one
    fixed table, at the next offset in a fixed random list.
    """

    def __init__(self, rows: int, columns: int, seeds: keras.random.SeedGenerator) -> None:
        rng = np.random.default_rng(0)
        self._row_count = rows
        table = rng.standard_normal((NOISE_WINDOW_COUNT + rows, columns), np.float32)
        offsets = rng.integers(NOISE_WINDOW_COUNT, size=NOISE_OFFSET_COUNT, dtype=np.int32)
        with tf.init_scope():  # Inside a graph, XLA would copy both into its program permanently.
            self._table = tf.constant(table)
            self._offsets = tf.constant(offsets)
        seed, call_count = tf.unstack(seeds.next())
        self._first_index = tf.cast((seed + 1_000 * call_count) % NOISE_OFFSET_COUNT, tf.int32)

    def get_window(self, position: tf.Tensor) -> tf.Tensor:
        offset = tf.gather(self._offsets, (self._first_index + position) % NOISE_OFFSET_COUNT)
        return tf.gather(self._table, offset + tf.range(self._row_count))


def load_hardened_weights(hardened_model: keras.Model, weights: list[np.ndarray]) -> None:
    """Give a copy of the model these weights, hardened. The model in training stays soft."""
    hardened_model.set_weights(weights)
    for layer in find_recurrent_layers(hardened_model):
        for cell in layer.cells:
            harden_cell(cell)


def harden_cell(cell: Cell) -> None:
    """Saturate the gates: each sigmoid becomes exactly 0 or 1, and tanh(j) becomes -1 or 1."""
    cell.kernel.assign(cell.kernel * HARDENING_SCALE)
    # The equations add a constant to the forget gate, which has to be scaled too.
    offset = np.repeat([0, 0, cell.forget_bias, 0], cell.units).astype(np.float32)
    cell.bias.assign((cell.bias + offset) * HARDENING_SCALE - offset)

    # From a multiple of 1/16, float32 counts exactly to over a million.
    c, m = np.split(cell.initial_state.numpy(), 2)
    c = np.round(c * 16) / 16
    cell.initial_state.assign(np.concatenate([c, m]))
