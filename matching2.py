"""Train two stacked LSTM layers to tell whether a string of parentheses is balanced.

python matching2.py                      trains until the model is proved right
python matching2.py --recipe original    repeats the original exercise

Edit the model or the optimizer, and run it again. TensorFlow is imported inside the functions,
so that --help does not wait for it.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from paren_rnn.cli import script
from paren_rnn.recipes import DEFAULT, Settings
from paren_rnn.runs import open_run

if TYPE_CHECKING:
    import keras

    from paren_rnn.selection import Result

# Two layers find their counter sooner with larger token weights and a steeper ramp.
RECIPE = replace(DEFAULT, token_scale=30, ramp_epochs=1_000, attempt_epochs=1_200)
DEFAULTS = Settings(script="matching2", length=30, recipe=RECIPE)


def build_model(settings: Settings = DEFAULTS) -> "keras.Model":
    """One-hot strings in, the probabilities of [balanced, not balanced] out."""
    import keras

    from paren_rnn.layers import Cell, Padding, Recurrent

    hidden_start = output_start = "lecun_uniform"  # the first weights
    if settings.recipe.original_start:
        hidden_start = keras.initializers.RandomNormal(0.1, 0.035)
        output_start = keras.initializers.RandomNormal(0.1, 0.035)

    strings = keras.Input((None, 3), name="strings")  # (batch, length, 3)
    tokens = Padding(settings.pad_to)(strings)  # masked, or read as the original did
    lower = Cell(settings.units, input_gain=settings.token_gain)  # learns its initial state too
    upper = Cell(settings.units)  # reads the m of the lower cell
    state = Recurrent([lower, upper])(tokens)  # the upper cell's last [c, m]: (batch, 2 * units)
    hidden = keras.layers.Dense(50, "relu", kernel_initializer=hidden_start)(state)
    probabilities = keras.layers.Dense(2, "softmax", kernel_initializer=output_start)(hidden)
    return keras.Model(strings, probabilities, name="stacked")


def train(**options: Any) -> "Result":
    """Minimise the cross entropy. The options are the command line's, as in train(seed=3)."""
    import keras

    from paren_rnn import training

    with open_run(DEFAULTS, **options) as run:
        settings = run.settings
        optimizer = keras.optimizers.Adagrad(
            settings.learning_rate, initial_accumulator_value=0.1, epsilon=0.0, clipvalue=2.0
        )
        return training.train(build_model, optimizer, run, evaluate_every=100)


if __name__ == "__main__":
    script.main(train, DEFAULTS)
