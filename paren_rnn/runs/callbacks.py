"""Connect Keras callbacks to the training loop, as `fit` would."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import keras

from paren_rnn import InputError
from paren_rnn.runs.setup import Run


@contextmanager
def start_callbacks(
    callbacks: Sequence[keras.callbacks.Callback] | None, run: Run
) -> Iterator[keras.callbacks.CallbackList]:
    """Callbacks use `model.optimizer` and `model.stop_training`, which only `fit` would set."""
    model = run.model
    callbacks = keras.tree.flatten(callbacks or [])
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise InputError(f"callbacks: expected Keras callbacks, not {callback!r}")
    previous_optimizer = getattr(model, "optimizer", None)
    model.optimizer = run.optimizer
    model.stop_training = False
    try:
        callback_list = keras.callbacks.CallbackList(
            callbacks, model=model, epochs=run.settings.last_epoch + 1, steps=None, verbose=0
        )
        callback_list.on_train_begin()
        yield callback_list
        rows = run.state.metrics
        callback_list.on_train_end(convert_to_logs(rows[-1]) if rows else {})
    finally:
        model.optimizer = previous_optimizer


def convert_to_logs(row: dict) -> dict:
    """Keras passes the epoch separately, and its callbacks monitor `val_loss` by default."""
    logs = {name: value for name, value in row.items() if name != "epoch" and value is not None}
    return logs | {"val_loss": row["loss"]}
