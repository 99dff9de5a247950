"""Any file that is given as a model gets predictions, or one line with the true cause."""

import json
import zipfile

import keras
import pytest
from editing import EXTRA_WEIGHT_EDIT, edit_function
from helpers import SINGLE, VERIFIED, assert_rejected, build_sequential

import matching
from paren_rnn.layers import Cell

pytestmark = pytest.mark.filterwarnings("ignore")


def rewrite_archive(source, target, old, new):
    with zipfile.ZipFile(source) as reader, zipfile.ZipFile(target, "w") as writer:
        for name in reader.namelist():
            writer.writestr(name, reader.read(name).replace(old, new))


@pytest.fixture
def check_file(run_command):
    return lambda path: run_command("paren_rnn", "check", path, "()")


def test_a_model_may_be_a_link_to_a_file_without_a_suffix(check_file, tmp_path):
    (tmp_path / "blob").write_bytes((SINGLE / "model.keras").read_bytes())
    (tmp_path / "model.keras").symlink_to(tmp_path / "blob")
    assert check_file(tmp_path) == (0, "() -> True\n", "")


def test_truncated_corrupt_and_newer_files_are_distinguished(check_file, tmp_path):
    path = tmp_path / "model.keras"
    path.write_bytes((VERIFIED / "model.keras").read_bytes()[:9_000])
    assert_rejected(check_file(path), "truncated")
    for new, cause in (b'"format_version": 9', "format version 9"), (b"?", "corrupt"):
        rewrite_archive(VERIFIED / "model.keras", path, b'"format_version": 1', new)
        assert_rejected(check_file(path), cause)


def test_weights_that_do_not_match_the_cell_are_not_called_corrupt(
    check_file, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        edit_function(patch, Cell, "build", EXTRA_WEIGHT_EDIT)
        matching.build_model().save(tmp_path / "model.keras")
        assert_rejected(check_file(SINGLE), "weights do not match the code")
    assert_rejected(check_file(tmp_path), "weights do not match the code")


class UnregisteredLayer(keras.layers.Layer):
    def call(self, x):
        return x[:, 0]


@pytest.mark.parametrize(
    ("build_layer", "cause"),
    [
        (lambda: keras.layers.Lambda(lambda x: x[:, 0]), "Lambda layer"),
        (UnregisteredLayer, "custom"),
    ],
)
def test_code_that_safe_mode_does_not_run_is_named(build_layer, cause, check_file, tmp_path):
    build_sequential(build_layer()).save(tmp_path / "model.keras")
    assert_rejected(check_file(tmp_path), cause)


def test_an_h5_model_gets_predictions(check_file, tmp_path):
    model = build_sequential(keras.layers.LSTM(2))
    model.save(tmp_path / "model.h5")
    model.save(tmp_path / "model.keras")
    assert check_file(tmp_path / "model.h5")[:2] == check_file(tmp_path / "model.keras")[:2]
    assert check_file(tmp_path / "model.h5")[0] == 0


def test_an_h5_lambda_layer_is_not_run(check_file, tmp_path):
    build_sequential(keras.layers.Lambda(lambda x: x[:, 0])).save(tmp_path / "model.h5")
    assert_rejected(check_file(tmp_path / "model.h5"), "Lambda")


def test_a_weights_file_is_named(check_file, tmp_path):
    build_sequential(keras.layers.LSTM(2)).save_weights(tmp_path / "a.weights.h5")
    assert_rejected(check_file(tmp_path / "a.weights.h5"), "has only weights")
    (tmp_path / "a.weights.h5").rename(tmp_path / "a.h5")
    assert_rejected(check_file(tmp_path / "a.h5"), "cannot load this HDF5 file as a model")


def test_a_model_that_was_saved_unbuilt_gets_no_random_weights(check_file, tmp_path):
    model = keras.Sequential([keras.layers.LSTM(2), keras.layers.Dense(2, "softmax")])
    model.save(tmp_path / "model.keras")
    assert_rejected(check_file(tmp_path), "has no weights")


def test_a_keras_2_model_is_named(check_file, tmp_path):
    build_sequential(keras.layers.LSTM(2)).save(tmp_path / "a.keras")
    module = b'"module": "keras", "class_name": "Sequential"'
    old_module = b'"module": "keras.src.engine.functional", "class_name": "Functional"'
    rewrite_archive(tmp_path / "a.keras", tmp_path / "b.keras", module, old_module)
    version = json.dumps(keras.version()).encode()
    rewrite_archive(tmp_path / "b.keras", tmp_path / "c.keras", version, b'"2.15.0"')
    assert_rejected(check_file(tmp_path / "c.keras"), "it is from Keras 2")
