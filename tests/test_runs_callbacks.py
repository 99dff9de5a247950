import csv

import keras
import numpy as np
import pytest
from helpers import FROZEN_RECIPE, have_same_weights, read_checkpoint, run_training
from keras.callbacks import CSVLogger, EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

import matching
from paren_rnn.loading import load_model

pytestmark = pytest.mark.usefixtures("without_xla")
OPTIONS = {"recipe": "plain", "units": 4, "evaluate_every": 10}


def test_hooks_run_in_order_and_change_no_result():
    events = []
    batch_losses = []

    def record_batch_end(batch, logs):
        events.append(f"batch end {batch}")
        batch_losses.append(logs["loss"])

    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: events.append("begin"),
        on_epoch_begin=lambda epoch, logs: events.append(f"epoch {epoch}"),
        on_epoch_end=lambda epoch, logs: events.append(logs),
        on_train_batch_begin=lambda batch, logs: events.append(f"batch {batch}"),
        on_train_batch_end=record_batch_end,
        on_train_end=lambda logs: events.append("end"),
    )
    result = run_training(callbacks=[callback], epochs=12, **OPTIONS)
    names = "attempt", "loss", "pos_accuracy", "neg_accuracy"
    first, second = (
        {name: row[name] for name in names} | {"val_loss": row["loss"]} for row in result.metrics
    )
    assert events == [
        *["begin", "epoch 0", first, "batch 0", "batch end 9"],
        *["epoch 10", second, "batch 10", "batch end 12", "end"],
    ]
    assert all(0 < loss < 10 for loss in batch_losses)  # The sum would be 100 times as large.
    assert have_same_weights(result.model, run_training(epochs=12, **OPTIONS).model)
    assert result.model.optimizer is None


def test_csv_logger_model_checkpoint_and_tensorboard_write_each_evaluation(tmp_path):
    callbacks = [
        CSVLogger(tmp_path / "log.csv"),
        ModelCheckpoint(tmp_path / "{epoch}-{attempt:.0f}.keras"),
        keras.callbacks.TensorBoard(tmp_path / "logs", histogram_freq=1),
    ]
    result = run_training(callbacks=callbacks, recipe=FROZEN_RECIPE, evaluate_every=5, epochs=10)
    with (tmp_path / "log.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for name in "epoch", "loss", "right_up_to":
        assert [float(row[name]) for row in rows] == [row[name] for row in result.metrics]
    assert {path.stem for path in tmp_path.glob("*.keras")} == {"1-1", "6-1", "11-1"}
    kernel = load_model(tmp_path / "11-1.keras").get_weights()[0]
    np.testing.assert_allclose(kernel, result.unhardened.get_weights()[0], atol=1e-3)
    [events] = (tmp_path / "logs" / "train").glob("events.*")
    assert events.read_bytes().count(b"epoch_pos_accuracy") == 3


def test_early_stopping_finishes_the_run_with_its_best_weights(tmp_path):
    callback = EarlyStopping(min_delta=100, patience=2, restore_best_weights=True)
    result = run_training(callbacks=[callback], out=tmp_path, **OPTIONS)
    assert [row["epoch"] for row in result.metrics] == [0, 10, 20]
    assert read_checkpoint(tmp_path).state.epoch == 20
    assert not result.stopped
    assert result.verification is not None
    np.testing.assert_equal(load_model(tmp_path).get_weights(), callback.best_weights)
    resumed = matching.train(resume=tmp_path, epochs=30)
    assert resumed.metrics == run_training(epochs=30, **OPTIONS).metrics


def test_a_reduced_learning_rate_applies_and_survives_a_resume(tmp_path):
    callback = ReduceLROnPlateau(factor=1e-9, patience=1, min_delta=100)
    run_training(callbacks=[callback], epochs=10, out=tmp_path, **OPTIONS)
    kernel = read_checkpoint(tmp_path).variables[0]
    matching.train(resume=tmp_path, epochs=20)
    np.testing.assert_allclose(read_checkpoint(tmp_path).variables[0], kernel, atol=1e-6)
