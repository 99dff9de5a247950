"""Take checkpoints of a run, and save the last one however the training loop ends."""

import copy
import time
import warnings
from contextlib import suppress
from typing import Any, Self

import numpy as np

from paren_rnn import InputError
from paren_rnn.files import CHECKPOINT_FILE
from paren_rnn.runs.directory import write_checkpoint
from paren_rnn.runs.fingerprint import write_fingerprint
from paren_rnn.runs.metrics import write_metrics
from paren_rnn.runs.setup import Run, assign_values
from paren_rnn.runs.state import Checkpoint
from paren_rnn.strings import decode_tokens

SAVE_INTERVAL_SECONDS = 2
MAX_DIAGNOSED_STRINGS = 200


class Checkpointer:
    """As a context manager, saves on exit. After an exception it saves the last checkpoint."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._checkpoint = create_checkpoint(run)
        self._is_saved = True
        self._saved_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        if error_type is None:
            self._checkpoint = create_checkpoint(self._run)
            self._save_checkpoint()
        elif not self._is_saved:
            assign_values(self._run.variables, self._checkpoint.variables)
            with suppress(InputError):  # The first error is the one to report.
                self._save_checkpoint()

    def take_checkpoint(self) -> None:
        """Copy the run's state, and save it if a save is due. Raise if training has diverged."""
        checkpoint = create_checkpoint(self._run)
        if not all(np.isfinite(value).all() for value in checkpoint.variables):
            cause = self._diagnose_divergence()
            epoch = checkpoint.state.epoch
            raise InputError(f"the weights are not finite before epoch {epoch:,}: {cause}")
        self._checkpoint = checkpoint
        self._is_saved = False
        if time.monotonic() - self._saved_time > SAVE_INTERVAL_SECONDS:
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        run = self._run
        if run.directory and run.fingerprint:
            run.fingerprint.record_predictions(CHECKPOINT_FILE, run.predictor)
            write_checkpoint(run.directory, self._checkpoint)
            write_fingerprint(run.directory, run.fingerprint)
            try:
                write_metrics(run.directory, self._checkpoint.state.metrics)
            except InputError as error:  # On Windows, a spreadsheet locks the file that it shows.
                warnings.warn(f"{error}; --resume writes it again", stacklevel=1)
        self._is_saved = True
        self._saved_time = time.monotonic()

    def _diagnose_divergence(self) -> str:
        """Look for an input on which the last finite weights output NaN."""
        assign_values(self._run.variables, self._checkpoint.variables)
        strings = self._run.task.sample.strings[:MAX_DIAGNOSED_STRINGS]
        is_finite = np.isfinite(self._run.predictor.predict_batch(strings)).all(axis=1)
        if is_finite.all():
            return "try a smaller --learning-rate"
        string = strings[is_finite.argmin()]
        tokens = string.argmax(axis=1) if string.ndim == 2 else string
        text = f'"{decode_tokens(tokens)}"' if string.shape[1:] == (3,) else tokens.tolist()
        return f"the model outputs NaN for the input {text}"


def create_checkpoint(run: Run) -> Checkpoint:
    values = [variable.numpy() for variable in run.variables]
    optimizer_name = type(run.optimizer).__name__
    return Checkpoint(copy.copy(run.state), values, optimizer_name, run.initial_learning_rate)
