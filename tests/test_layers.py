"""Our layers, in the scripts' models and in other people's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import SINGLE, STACKED, VERIFIED
from oracles import encode_one_hot, predict_with_keras, run_lstm

import data_gen
import matching
import matching2
from paren_rnn.layers import Cell, Padding, Recurrent
from paren_rnn.loading import load_model

LENGTHS = [*range(10), 63, 64, 1_023, 1_100, 2_049, 4_097, 16_384, 65_537, 99_999, 100_000]


def build_model(script, recipe):
    return script.build_model(script.DEFAULTS.with_options(recipe=recipe))


def randomize_weights(model, size=0.3):
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, size, weight.shape) for weight in model.weights])
    return model


def list_weights_changed_by_fit(model, inputs, labels, **options):
    before = model.get_weights()
    model.compile("adagrad", "categorical_crossentropy", **options)
    model.fit(inputs, labels, verbose=0)
    return [bool((a != b).any()) for a, b in zip(before, model.get_weights(), strict=True)]


def add_head(*layers, features=3):
    return keras.Sequential(
        [keras.Input((None, features)), *layers, keras.layers.Dense(2, "softmax")]
    )


@pytest.mark.parametrize(("script", "count"), [(matching, 4_512), (matching2, 8_232)])
def test_parameter_count(script, count, capsys):
    script.build_model().summary()
    out = capsys.readouterr().out
    assert f"Trainable params: {count:,}" in out
    assert f"Total params: {count:,}" in out


def test_original_initial_weights():
    keras.utils.set_random_seed(0)
    single, stacked = (
        build_model(script, "original").get_weights() for script in (matching, matching2)
    )
    assert (single[0] == 0.5).all()
    assert (single[2] == 0.5).all()
    for weight in stacked[:8:2]:
        assert 0.97 < np.abs(weight).max() / np.sqrt(3 / len(weight)) <= 1
    for kernel in single[-4], single[-2], stacked[-4], stacked[-2]:
        assert (kernel.mean(), kernel.std()) == pytest.approx((0.1, 0.035), abs=0.01)
    assert not any(weight.any() for weight in single + stacked if weight.ndim == 1)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("directory", [VERIFIED, STACKED], ids=["format 1", "format 2"])
def test_keras_trains_the_unhardened_model_further(directory, jit_compile):
    data_gen.seed(0)
    model = keras.saving.load_model(directory / "unhardened.keras")
    assert all(
        list_weights_changed_by_fit(model, *data_gen.gen_data_batch(64, 8), jit_compile=jit_compile)
    )


def test_any_batch_size_and_length():
    data_gen.seed(0)
    model = load_model(SINGLE)
    for size, length in (1, 3), (7, 200), (1_000, 41):
        inputs, labels = data_gen.gen_data_batch(size, length)
        assert (model.predict(inputs, verbose=0).round() == labels).all()


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("directory", [VERIFIED, SINGLE], ids=["format 1", "format 2"])
def test_padding_and_rows_of_zeros_change_no_prediction(directory, jit_compile):
    model = keras.saving.load_model(directory / "model.keras")
    model.compile(jit_compile=jit_compile)
    assert predict_with_keras(model, [""]) > 0.5
    assert predict_with_keras(model, [""], length=5) > 0.5
    plain = encode_one_hot(["()", "(("])
    for inputs in encode_one_hot(["()", "(("], 9), np.pad(plain, [[0, 0], [0, 7], [0, 0]]):
        np.testing.assert_allclose(model.predict(inputs, verbose=0), model(plain), atol=1e-6)


def test_the_original_recipe_reads_padding_but_not_rows_of_zeros():
    model = randomize_weights(build_model(matching, "original"))
    plain = encode_one_hot(["()"])
    assert np.array_equal(model(np.pad(plain, [[0, 0], [0, 3], [0, 0]])), model(plain))
    assert not np.allclose(model(encode_one_hot(["()"], 5)), model(plain))


def test_cells_of_unequal_size_read_every_step_of_any_features():
    sequences = np.random.default_rng(0).random((4, 6, 5), np.float32)
    layer = Recurrent([Cell(8), Cell(4)])
    layer(sequences)
    weights = randomize_weights(layer).get_weights()
    _, c, m = run_lstm(run_lstm(sequences, *weights[:4])[2], *weights[4:])
    np.testing.assert_allclose(layer(sequences), np.hstack([c[:, -1], m[:, -1]]), atol=1e-6)


@pytest.mark.parametrize("mask_zero", [False, True])
def test_only_a_keras_mask_skips_steps(mask_zero):
    embedding = keras.layers.Embedding(3, 8, mask_zero=mask_zero)
    model = keras.Sequential([keras.Input((None,)), embedding, layer := Recurrent([Cell(4)])])
    tokens = np.array([[1, 0, 2, 2, 0]])
    read = tokens[tokens > 0][None] if mask_zero else tokens
    _, c, m = run_lstm(randomize_weights(model).get_weights()[0][read], *layer.get_weights())
    np.testing.assert_allclose(model(tokens), np.hstack([c[:, -1], m[:, -1]]), atol=1e-6)


def test_the_cell_works_in_the_built_in_rnn_layer(tmp_path):
    data_gen.seed(0)
    inputs, labels = data_gen.gen_data_batch(32, 6)
    layer = keras.layers.RNN(Cell(8), return_sequences=True)
    model = randomize_weights(add_head(layer, keras.layers.GlobalAveragePooling1D()))
    np.testing.assert_allclose(layer(inputs), run_lstm(inputs, *layer.get_weights())[2], atol=1e-6)
    assert all(list_weights_changed_by_fit(model, inputs, labels))  # the initial state too
    model.save(tmp_path / "model.keras")
    assert np.array_equal(load_model(tmp_path)(inputs), model(inputs))


def test_trainable_false_freezes_the_cells(tmp_path):
    add_head(Recurrent([Cell(4)], trainable=False)).save(tmp_path / "model.keras")
    for model in add_head(Recurrent([Cell(4)], trainable=False)), load_model(tmp_path):
        assert (
            list_weights_changed_by_fit(model, *data_gen.gen_data_batch(32, 6))
            == [False] * 4 + [True] * 2
        )


def test_our_layers_stay_in_float32_under_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        models = matching2.build_model(), add_head(Padding(), keras.layers.RNN(Cell(4)))
    finally:
        keras.config.set_dtype_policy("float32")
    assert [layer.compute_dtype for layer in models[0].layers[1:4]] == ["float32"] * 2 + ["float16"]
    for model in models:
        assert any(list_weights_changed_by_fit(model, *data_gen.gen_data_batch(512, 6)))


@pytest.mark.filterwarnings("ignore")
def test_saved_model_and_tflite_exports(tmp_path):
    model = load_model(SINGLE)
    inputs = encode_one_hot(["(())", "())(", ""], 6)
    model.export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(saved.serve(inputs), model(inputs), atol=1e-5)

    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    [lite] = (
        tf.lite.Interpreter(model_content=converted).get_signature_runner()(strings=inputs).values()
    )
    np.testing.assert_allclose(lite, model(inputs), atol=1e-5)


class ChecksumCell(Cell):
    """Its c depends on every token and on their order, and its m counts the steps."""

    def step(self, x, c, m, noise=0):
        return (31 * c + x[1:2] + 2 * x[2:3] + 5 * x[0:1]) % 65_521, m + 1


def compute_checksum(tokens):
    total = 0
    for token in tokens.tolist():
        total = (31 * total + token) % 65_521
    return total


@pytest.mark.parametrize("use_xla", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_loop_reads_each_token_once_and_in_order(training, use_xla):
    rng = np.random.default_rng(0)
    model = keras.Sequential([keras.Input((None, 3)), Padding(), Recurrent([ChecksumCell(1)])])
    options = {"jit_compile": use_xla, "reduce_retracing": True, "autograph": False}
    run_model = tf.function(lambda x: model(x, training=training), **options)
    strings = [rng.integers(1, 3, length) for length in LENGTHS]
    # All lengths run together, with padding. Two odd ones also run alone, without it.
    singletons = [[string] for string in strings if len(string) in (1, 99_999)]
    for group in [strings, *singletons]:
        tokens = np.array([np.pad(each, (0, len(group[-1]) - len(each))) for each in group])
        expected = [[compute_checksum(each), len(each)] for each in group]
        assert run_model(np.eye(3, dtype=np.float32)[tokens]).numpy().tolist() == expected
