"""Select the model that a run keeps: a proved one, or else the one that is correct furthest."""

import math
from typing import NamedTuple

from paren_rnn.prediction import Predictor
from paren_rnn.runs.state import Weights, are_equal
from paren_rnn.verification import Budget, Verification, verify

# This check takes a fraction of a second. The `verify` command goes further.
MAX_LENGTH = 1_000
BUDGET = Budget(exhaustive_length=14, search_bytes=1_000_000)


class Candidate(NamedTuple):
    weights: Weights
    unhardened_weights: Weights | None  # This is None if a stored model has lost them.
    is_stored: bool = False  # An earlier finish of this run saved it as model.keras.


def select_candidate(
    candidates: list[Candidate], predictor: Predictor
) -> tuple[Candidate, Verification]:
    """Verify each candidate in the predictor's model. In a tie the first one wins."""
    model = predictor.model
    original_weights = model.get_weights()
    results: list[tuple[Candidate, Verification]] = []
    try:
        for candidate in candidates:
            if any(are_equal(candidate.weights, other.weights) for other, _ in results):
                continue
            model.set_weights(candidate.weights)
            verification = verify(predictor, MAX_LENGTH, budget=BUDGET)
            results.append((candidate, verification))
            if verification.proved:
                break
    finally:
        model.set_weights(original_weights)
    return max(results, key=lambda result: _compute_rank(*result))


def _compute_rank(candidate: Candidate, verification: Verification) -> tuple:
    if verification.counterexample is not None:
        return verification.right_up_to, len(verification.counterexample), False
    # A stored model may be correct far past the budget, so it stays until one is shown better.
    return verification.right_up_to, math.inf, candidate.is_stored
