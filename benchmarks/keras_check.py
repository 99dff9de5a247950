"""`check --file` in tuned, plain Keras: python -m benchmarks.keras_check MODEL F BATCH STEP

Strings are sorted by length and padded to a multiple of STEP, so that XLA compiles few shapes and
wastes little. The LSTM is spared the masking that correct predictions would need.
"""

import sys
from pathlib import Path

import numpy as np

from paren_rnn.cli import configure_tensorflow
from paren_rnn.strings import encode_strings, get_lengths


def main(model_file: str, file: str, batch: int, step: int) -> None:
    configure_tensorflow()
    import keras

    tokens = keras.Input((None,), dtype="int8")
    one_hot = keras.ops.one_hot(keras.ops.cast(tokens, "int32"), 3)
    model = keras.Model(tokens, keras.saving.load_model(model_file, compile=False)(one_hot))
    model.compile(jit_compile=True, steps_per_execution=16)

    strings = np.array(Path(file).read_text().split(), object)
    padded = -(-get_lengths(strings) // step) * step
    predictions = np.empty(len(strings), bool)
    for length in np.unique(padded):
        rows = np.flatnonzero(padded == length)
        rows = np.pad(rows, (0, -len(rows) % batch), "edge")  # a short batch would compile again
        inputs = encode_strings(strings[rows], length)
        predictions[rows] = model.predict(inputs, batch, verbose=0)[:, 0] > 0.5
    print("\n".join(f"{s} -> {a}" for s, a in zip(strings, predictions.tolist(), strict=True)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
