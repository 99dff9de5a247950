"""How a model is trained: the loss, the step, the evaluation and the loop."""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from paren_rnn.batches import Batch, BatchSampler, MakeBatch
from paren_rnn.compilation import CompiledFunction, MultiStepFunction
from paren_rnn.counting import WARMUP_INTERVAL, attach_regularizer, load_hardened_weights
from paren_rnn.evaluation import compute_accuracies
from paren_rnn.recipes import Settings
from paren_rnn.runs.callbacks import convert_to_logs, start_callbacks
from paren_rnn.runs.checkpointing import Checkpointer
from paren_rnn.runs.progress import ProgressLogger
from paren_rnn.runs.result import Result, finish_run
from paren_rnn.runs.setup import Run, Script, open_run, reinitialize_model
from paren_rnn.runs.state import TrainState
from paren_rnn.verification import prove_weights


def loss(labels: tf.Tensor, probabilities: tf.Tensor) -> tf.Tensor:  # (batch, 2) -> (batch,)
    """Return the loss of each string."""
    # Keras uses the logits behind the softmax, so a confident misclassification has a finite loss.
    return keras.losses.categorical_crossentropy(labels, probabilities)


def train_step(
    model: keras.Model,
    optimizer: keras.Optimizer,
    strings: tf.Tensor,  # (batch, length, 3)
    labels: tf.Tensor,  # (batch, 2)
) -> tf.Tensor:
    """Take one step of gradient descent on the summed loss of one batch."""
    with tf.GradientTape() as tape:
        probabilities = model(strings, training=True)
        losses = tf.cast(loss(labels, probabilities), tf.float32)
        for penalty in model.losses:  # These are the cell penalty, and any Keras regularizer.
            losses += tf.cast(penalty, tf.float32)
        total = tf.reduce_sum(losses)
        scaled = optimizer.scale_loss(total)  # This changes nothing, except in half precision.
    gradients = tape.gradient(scaled, model.trainable_weights)
    optimizer.apply(gradients, model.trainable_weights)  # The optimizer clips them first.
    return total


def test_step(
    model: keras.Model, strings: tf.Tensor, labels: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a batch's mean loss and its probabilities, without noise or penalty."""
    probabilities = model(strings, training=False)
    return tf.reduce_mean(loss(labels, probabilities)), tf.cast(probabilities, tf.float32)


def evaluate_model(run_test_step: Callable, positive: Batch, negative: Batch) -> dict:
    """Return the mean loss on both batches, and the accuracy for each label."""
    positive_loss, positive_probabilities = run_test_step(*positive)
    negative_loss, negative_probabilities = run_test_step(*negative)
    mean_loss = float(positive_loss + negative_loss) / 2
    probabilities = np.concatenate([positive_probabilities, negative_probabilities])
    labels = np.concatenate([positive.labels, negative.labels])
    accuracies = compute_accuracies(probabilities, labels)
    return {
        "loss": float(f"{mean_loss:.6g}"),
        "pos_accuracy": accuracies["pos_accuracy"],
        "neg_accuracy": accuracies["neg_accuracy"],
    }


def run_training_loop(
    run: Run,
    logger: ProgressLogger,
    callbacks: keras.callbacks.CallbackList,
    stop: threading.Event,
    on_progress: Callable | None,
) -> bool:
    """Train until a proof or the last epoch. Return whether `stop` interrupted the run."""
    settings = run.settings
    recipe = settings.recipe
    model = run.model
    state = run.state
    sampler = BatchSampler(run.script.make_batch, settings, state.epoch)
    run_train_steps = MultiStepFunction(partial(train_step, model, run.optimizer), model, settings)
    run_test_step = CompiledFunction(partial(test_step, model), model)

    with attach_regularizer(model, recipe) as regularizer, Checkpointer(run) as checkpointer:
        while state.epoch <= settings.last_epoch and not (state.is_finished or model.stop_training):
            if stop.is_set():
                return True

            if state.epoch % settings.evaluate_every == 0:
                callbacks.on_epoch_begin(state.epoch)
                positive, negative = sampler.pop_evaluation_batches(state.epoch)
                metrics = evaluate_model(run_test_step, positive, negative)

                if recipe.harden:
                    weights = model.get_weights()
                    load_hardened_weights(run.hardened_model, weights)
                    proof = prove_weights(run.hardened_model)
                    metrics["right_up_to"] = proof.right_up_to
                    state.update_best_weights(weights, proof.right_up_to, metrics["loss"])
                    state.is_finished = proof.proved

                row = state.add_row(metrics)
                logger.log_row(row)
                callbacks.on_epoch_end(state.epoch, convert_to_logs(row))
                if state.is_finished or model.stop_training:
                    break

                if 0 < recipe.attempt_epochs <= state.epochs_in_attempt:
                    if state.epoch == settings.last_epoch:
                        break  # No epochs are left for another attempt.
                    logger.log_restart(state)
                    state.start_next_attempt()
                    reinitialize_model(run)

            if on_progress:
                on_progress(copy.copy(state))
            regularizer.update_schedule(state.epochs_in_attempt)

            # One compiled call runs `train_step` on several batches, while we sample the next.
            epochs = get_next_epochs(state, settings, run_train_steps.max_step_count)
            batches = sampler.pop_training_batches(epochs)
            prefetch = partial(sampler.prefetch_batches, epochs.stop + len(epochs))
            callbacks.on_train_batch_begin(epochs[0])
            total_loss = run_train_steps(epochs, batches, while_waiting=prefetch)
            state.epoch = epochs.stop

            checkpointer.take_checkpoint()
            callbacks.on_train_batch_end(epochs[-1], {"loss": total_loss / settings.batch_size})
    return False


def get_next_epochs(state: TrainState, settings: Settings, max_count: int) -> range:
    """Return the epochs that can run before the loop has something else to do."""
    until_evaluation = settings.evaluate_every - state.epoch % settings.evaluate_every
    until_schedule_update = WARMUP_INTERVAL - state.epochs_in_attempt % WARMUP_INTERVAL
    until_end = settings.last_epoch + 1 - state.epoch
    count = min(until_evaluation, until_schedule_update, until_end, max_count)
    return range(state.epoch, state.epoch + count)


def train(
    make_batch: MakeBatch,
    build_model: Callable[[Settings], keras.Model],
    build_optimizer: Callable[[Settings], keras.Optimizer],
    defaults: Settings,
    evaluate_every: int | None = None,
    *,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    quiet: bool = False,
    stop: threading.Event | None = None,
    on_progress: Callable[[TrainState], None] | None = None,
    **options: Any,
) -> Result:
    """Train until the model is proved correct, or until the last epoch. Return a `Result`.

    Every option is a keyword, as in train(seed=3). Those not given come from `DEFAULTS`.

    recipe: "default", "plain", "original", or a `Recipe`.
    seed: The same seed repeats a run. By default it is random.
    epochs: The last epoch. An epoch is one batch.
    length: The longest training string.
    units: The hidden units in each layer.
    batch_size: The strings in a batch.
    learning_rate: This replaces the recipe's.
    evaluate_every: The epochs between evaluations.
    out: A directory to save the run in. Without it, nothing is written.
    resume: The directory of a run to continue. A larger `epochs` extends it.
    callbacks: Keras callbacks. Their epoch hooks run at each evaluation.
    quiet: If True, print nothing.
    stop: A `threading.Event` that interrupts the run.
    on_progress: A function that gets the `TrainState` before each compiled call.
    """
    script = Script(make_batch, build_model, build_optimizer)
    stop = stop or threading.Event()
    if evaluate_every is not None:
        options["evaluate_every"] = evaluate_every
    with open_run(script, defaults, **options) as run:
        logger = ProgressLogger(run.settings, quiet)
        logger.log_start(run)
        with start_callbacks(callbacks, run) as callback_list:
            is_stopped = run_training_loop(run, logger, callback_list, stop, on_progress)
        return finish_run(run, logger, is_stopped)
