"""An interrupted run loses nothing that it has saved."""

import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    FROZEN_RECIPE,
    SINGLE,
    assert_rejected,
    assert_same_training,
    read_checkpoint,
    read_files,
    run_training,
    start_python,
)

import matching
from paren_rnn import InputError
from paren_rnn.runs.directory import read_run, write_checkpoint

ORIGINAL_OPTIONS = "--recipe", "original", "--seed", "3"


def test_a_run_with_xla_resumes_exactly_after_signals_and_a_kill(tmp_path, run_command):
    directory = tmp_path / "my run"
    resume_arguments = "matching.py", "--resume", directory

    def interrupt_process(arguments, number, is_ready=lambda: True):
        process = start_python(*arguments)
        row_count = 0
        while row_count < 3 or not is_ready():
            line = process.stdout.readline()
            assert line
            row_count += "epoch" in line
        assert_rejected(run_command("matching", "--resume", directory), "another run is using")
        process.send_signal(number)
        return *process.communicate(), process.returncode

    start_arguments = "matching.py", *ORIGINAL_OPTIONS, "--epochs", 10**6, "--out", directory
    for arguments, number in (start_arguments, signal.SIGINT), (resume_arguments, signal.SIGTERM):
        out, err, status = interrupt_process(arguments, number)
        assert (status, err) == (128 + number, "")
        assert out.endswith(f"{sys.executable} matching.py --resume '{directory}'\n")
    epoch = read_checkpoint(directory).state.epoch
    interrupt_process(
        resume_arguments, signal.SIGKILL, lambda: read_checkpoint(directory).state.epoch > epoch
    )

    last_epoch = read_checkpoint(directory).state.epoch + 150
    assert run_command("matching", "--resume", directory, "--epochs", last_epoch)[0] == 0
    matching.train(recipe="original", seed=3, epochs=last_epoch, out=tmp_path / "whole")
    assert_same_training(directory, tmp_path / "whole")


def test_a_second_ctrl_c_ends_a_long_call(tmp_path):
    process = start_python("matching2.py", "--length", 100, "--units", 128, "--out", tmp_path)
    while "%" not in (line := process.stdout.readline()):
        assert line
    for _ in range(2):
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
    assert process.communicate() == ("", "")
    assert process.returncode == 130
    settings, _ = read_run(tmp_path)
    assert settings.units == 128


def test_an_exception_saves_the_last_checkpoint_and_its_predictions(tmp_path):
    def raise_interrupt(state):
        if state.epoch == 20:  # The model has just been reinitialized.
            raise KeyboardInterrupt

    directory = tmp_path / "interrupted"
    options = {
        "recipe": replace(FROZEN_RECIPE, attempt_epochs=20),
        "evaluate_every": 10,
        "epochs": 30,
    }
    with pytest.raises(KeyboardInterrupt):
        run_training(on_progress=raise_interrupt, out=directory, **options)
    assert read_checkpoint(directory).state.epoch == 20
    with (
        pytest.raises(InputError, match="other predictions"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("paren_rnn.layers.Cell.forget_bias", -9)
        matching.train(resume=directory)
    matching.train(resume=directory)
    run_training(out=tmp_path / "whole", **options)
    assert_same_training(directory, tmp_path / "whole")


def test_an_error_in_prefetching_keeps_the_completed_epochs(tmp_path):
    def make_batch(settings, rng, count, label=None):
        if settings.current_epoch == 25:
            raise ZeroDivisionError
        return matching.make_batch(settings, rng, count, label)

    with pytest.raises(ZeroDivisionError):
        run_training(make_batch=make_batch, evaluate_every=10, out=tmp_path)
    assert read_checkpoint(tmp_path).state.epoch == 10


def test_a_failed_write_keeps_the_previous_checkpoint(copy_run, monkeypatch):
    def write_partial_file(path, **_):
        path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", write_partial_file)
    directory = copy_run(SINGLE)
    with pytest.raises(KeyboardInterrupt):
        write_checkpoint(directory, read_checkpoint(directory))
    assert read_files(directory) == read_files(SINGLE)


def test_a_run_that_fails_before_its_first_checkpoint_can_be_repeated(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    options = {"out": tmp_path, "epochs": 0, "units": 2}
    for owner, name, error in (matching, "build_model", OSError), (np, "savez", InputError):
        with monkeypatch.context() as patch, pytest.raises(error, match="No space"):
            patch.setattr(owner, name, raise_disk_full)
            matching.train(**options)
    assert matching.train(**options).verification
    assert (tmp_path / "model.keras").exists()


def test_a_locked_metrics_file_does_not_end_the_run(tmp_path, monkeypatch):
    def replace_unless_locked(source, target):
        if target.name == "metrics.csv":
            raise PermissionError(13, "Access is denied")
        return replace_path(source, target)

    replace_path = Path.replace
    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    with pytest.warns(UserWarning, match="metrics.csv: Access is denied"):
        matching.train(epochs=0, out=tmp_path)
    assert (tmp_path / "model.keras").exists()
