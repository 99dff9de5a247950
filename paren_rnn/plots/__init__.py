"""Figures of runs and models. Each function returns a Matplotlib figure."""

from paren_rnn.plots.cell_states import cells
from paren_rnn.plots.learning_curves import curves
from paren_rnn.plots.length_accuracy import lengths

__all__ = ["cells", "curves", "lengths"]
