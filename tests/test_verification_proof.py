"""The proof's argument, against an independent checker and a plain float32 simulation."""

import fault_injection
import numpy as np
import pytest
from fault_injection import HIGH, LOW, add_cell_unit, add_head_unit, create_counter_weights
from helpers import SINGLE, STACKED
from oracles import encode_one_hot, is_balanced, list_strings, run_lstm
from proof_checker import find_violations

from paren_rnn.loading import load_model
from paren_rnn.verification import rounding
from paren_rnn.verification.machine import CellWeights, CounterMachine, DenseWeights
from paren_rnn.verification.proof import prove_machine
from paren_rnn.verification.search import search_machine

FAR = 500_000
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run_search(machine, up_to):
    return search_machine(machine, up_to, max_bytes=20_000_000)


def convert_to_float32(weights):
    return [np.asarray(weight, np.float32) for weight in weights]


def create_machine(weights, layers=1):
    weights = convert_to_float32(weights)
    cells = [CellWeights(*weights[n : n + 4]) for n in range(0, 4 * layers, 4)]
    head = [DenseWeights(*weights[n : n + 2]) for n in range(4 * layers, len(weights), 2)]
    return CounterMachine(cells, head)


def prove_weights(weights, layers=1):
    return prove_machine(create_machine(weights, layers))[0]


def create_certificate(weights, layers=1):
    result, nodes = prove_machine(create_machine(weights, layers))
    assert result.proved, result.inconclusive_reason
    return vars(nodes)


def simulate_network(weights, strings):
    """Plain float32, for one layer. Returns c and the prediction after each character."""
    weights = convert_to_float32(weights)
    _, c, m = run_lstm(encode_one_hot(strings), *weights[:4], dtype=np.float32)
    x = np.concatenate([c, m], axis=2) @ weights[4] + weights[5]
    for kernel, bias in zip(weights[6::2], weights[7::2], strict=True):
        x = np.maximum(x, 0) @ kernel + bias
    return c, x[..., 0] > x[..., 1]


def compute_true_depths(strings):
    """The depth after each character, or -1 once it has been negative."""
    depths = np.where(encode_one_hot(strings)[..., 1] == 1, 1, -1).cumsum(axis=1)
    return np.where(np.minimum.accumulate(depths, axis=1) < 0, -1, depths)


@pytest.mark.parametrize(("directory", "layers"), [(SINGLE, 1), (STACKED, 2)])
def test_the_checker_confirms_the_stored_proofs(directory, layers):
    weights = load_model(directory).get_weights()
    assert find_violations(weights, layers, create_certificate(weights, layers)) == []


def test_the_checker_can_reject():
    weights = convert_to_float32(create_counter_weights())
    nodes = create_certificate(weights)
    assert find_violations(weights, 1, nodes) == []
    for depth in 0, 5:
        others = nodes["depth"] != depth
        assert find_violations(weights, 1, {key: part[others] for key, part in nodes.items()})
    assert find_violations(
        convert_to_float32(fault_injection.inject_window_fault(weights, FAR)), 1, nodes
    )


def add_prefix_counter():
    """One more cell counts the "(" at the start, and the first ")" clears it for good."""
    weights = add_cell_unit(
        create_counter_weights(), 0, [LOW, HIGH, HIGH, HIGH], [9 * LOW, HIGH, LOW, HIGH]
    )
    weights[0][5, 2] = 3 * HIGH  # Its own m holds its input gate open.
    weights[3][[2, 5]] = 1
    return weights


def add_blinking_unit():
    """One more cell never changes its c, but shows it only after "("."""
    weights = add_cell_unit(
        create_counter_weights(), 0, [LOW, HIGH, HIGH, HIGH], [LOW, HIGH, HIGH, LOW]
    )
    weights[3][2] = 1
    return weights


def add_offset_counter():
    """A second counter is 13 ahead, so that rays begin early, and only a ray leads back down."""
    weights = add_cell_unit(add_blinking_unit(), 0, [HIGH, HIGH, HIGH, LOW], [HIGH, LOW, HIGH, LOW])
    weights[3][3] = 13
    return weights


@pytest.mark.parametrize("build", [add_prefix_counter, add_blinking_unit, add_offset_counter])
def test_the_set_is_closed_with_other_cells_beside_the_counter(build):
    assert find_violations(convert_to_float32(build()), 1, create_certificate(build())) == []


def sample_machine_weights(rng):
    """Return a correct counter with random extra units, which may or may not break it."""
    weights = create_counter_weights()
    for _ in range(rng.integers(1, 3)):
        weights = add_cell_unit(weights, 0, *rng.choice([HIGH, LOW], (2, 4)).tolist())
        units = len(weights[2])
        gates = np.arange(4) * units + units - 1
        weights[0][3:, gates] = rng.normal(0, 2e9, (units, 4)) * (rng.random((units, 4)) < 0.3)
        weights[3][units - 1] = rng.integers(-32, 33) / 16
    for _ in range(rng.integers(3)):
        slopes = {rng.integers(2 * units): rng.choice([-1, 1])}
        weights = add_head_unit(weights, slopes, -rng.integers(60), rng.normal(0, 10))
    return weights


def test_random_machines_against_a_plain_simulation():
    rng = np.random.default_rng(0)
    strings = ["(" * n + ")" * (160 - n) for n in (0, 30, 80, 160)]
    for probability in np.linspace(0.3, 0.9, 20):
        first = rng.choice(["(", ")"], 80, p=[probability, 1 - probability])
        second = rng.choice([")", "("], 80, p=[probability, 1 - probability])
        strings.append("".join([*first, *second]))
    depths = compute_true_depths(strings)

    outcomes = []
    for _ in range(80):
        weights = sample_machine_weights(rng)
        result, nodes = prove_machine(create_machine(weights))
        c, accepted = simulate_network(weights, strings)
        is_correct = accepted == (depths == 0)
        assert is_correct[:, : int(min(max(result.right_up_to, 0), 160))].all()
        outcomes.append((result.proved, is_correct.all()))
        if result.proved:
            assert find_violations(convert_to_float32(weights), 1, vars(nodes)) == []
            reached = np.unique(np.dstack([c, depths]).reshape(-1, c.shape[2] + 1), axis=0)
            offsets = reached[:, None] - np.c_[nodes.c, nodes.depth]
            directions = np.c_[nodes.c_direction, nodes.depth_direction]
            steps = np.maximum((offsets * directions).max(axis=2, keepdims=True), 0)
            assert (offsets == steps * directions).all(axis=2).any(axis=1).all()
    assert outcomes.count((True, True)) >= 12
    assert outcomes.count((False, False)) >= 2


def test_the_bounded_search_finds_the_simulations_shortest_counterexample():
    rng = np.random.default_rng(1)
    strings = list_strings(9)
    lengths = set()
    is_balanced_so_far = compute_true_depths(strings) == 0
    for _ in range(60):
        weights = sample_machine_weights(rng)
        weights = add_head_unit(weights, {rng.integers(3): 1}, -rng.integers(1, 12), 1e3)
        result = run_search(create_machine(weights), 9)
        wrong_at = np.flatnonzero(
            (simulate_network(weights, strings)[1] != is_balanced_so_far).any(axis=0)
        )
        if result.counterexample:
            assert len(result.counterexample) == wrong_at[0] + 1
            accepted = simulate_network(weights, [result.counterexample])[1][0, -1]
            assert accepted != is_balanced(result.counterexample)
            lengths.add(len(result.counterexample))
        elif result.verified:
            assert not wrong_at.size
    assert len(lengths) > 3


def test_a_breakpoint_in_a_deeper_layer_of_the_head_is_checked():
    def add_bump(output_weight):
        """The first layer is straight far out. Only the second bends, around one depth."""
        *cell, kernel, bias, output_kernel, last = create_counter_weights()
        second = np.c_[np.eye(3), np.outer([1, 0, 0], [1, 1, 1])]
        second_bias = [0, 0, 0, 2_000 - FAR, -FAR, -2_000 - FAR]
        output_kernel = np.r_[output_kernel, np.outer([1, -2, 0.999], [output_weight, 0])]
        return [*cell, kernel, bias, second, second_bias, output_kernel, last]

    assert prove_weights(add_bump(output_weight=1)).proved
    assert not prove_weights(add_bump(output_weight=1e4)).proved


def test_rounding_counts_all_along_a_ray():
    """Two large output_kernel cancel exactly, but in float32 they swallow the true one, far out."""

    def add_cancelling_units(output_weight):
        weights = add_head_unit(create_counter_weights(), {0: 1}, -100, output_weight)
        return add_head_unit(weights, {0: 1}, -100, -output_weight)

    assert prove_weights(add_cancelling_units(10)).proved
    assert (
        "logit difference's margin" in prove_weights(add_cancelling_units(1e9)).inconclusive_reason
    )


@pytest.mark.parametrize(
    ("candidate", "gate"),
    [*((HIGH, gate) for gate in range(4)), (LOW, 2), (LOW, 3)],
    ids=[*"ijfo", "f below zero", "o below zero"],
)
def test_each_gate_that_matters_needs_its_margin(candidate, gate):
    gates = [HIGH, candidate, LOW, HIGH]
    assert prove_weights(add_cell_unit(create_counter_weights(), 0, gates, gates)).proved
    gates[gate] = np.sign(gates[gate]) * 100
    result = prove_weights(add_cell_unit(create_counter_weights(), 0, gates, gates))
    assert "gate's margin" in result.inconclusive_reason


def test_the_bound_on_m_allows_for_an_inexact_tanh():
    weights = add_blinking_unit()
    weights[3][2] = 1 / 16
    machine = create_machine(weights)
    states = machine.step(machine.initial_states, np.array([1])).states
    library_tanh = np.tanh(1 / 16) + 15 * 2.0**-24
    assert abs(library_tanh - states.m[0, 2]) < states.m_error[0, 2] < 1e-5


def test_a_gate_that_cannot_matter_may_not_overflow():
    weights = add_cell_unit(create_counter_weights(), 0, *[[LOW, HIGH, LOW, LOW]] * 2)
    assert prove_weights(weights).proved
    j = 1 * 3 + 2  # The new cell's input gate is shut, so its j cannot matter.
    weights[0][1:4, j] = 3e38
    weights[1][j] = -3e38
    assert prove_weights(weights).inconclusive_reason == "a gate may overflow"
    assert not run_search(create_machine(weights), 10).verified


def test_a_head_that_overflows_far_out_has_no_proof():
    weights = add_head_unit(create_counter_weights(), {0: 1e33}, 0, output_weight=0)
    assert prove_weights(weights).inconclusive_reason == "a logit difference may overflow"


def test_a_weight_that_may_underflow_is_not_trusted():
    def set_small_weight(weight):
        weights = create_counter_weights()
        weights[4][0, 0] = weight
        weights[6][0, 0] = -(2.0**-3) / weight
        weights[7][0] = 2.0**-4
        return weights

    assert prove_weights(set_small_weight(2.0**-100)).proved
    assert not prove_weights(set_small_weight(2.0**-130)).proved
    assert run_search(create_machine(set_small_weight(2.0**-130)), 10).right_up_to < 1


def test_a_product_that_may_underflow_is_not_trusted():
    tiny = rounding.Interval(np.array([[2.0**-70]]), np.zeros((1, 1)))
    product = rounding.Affine(np.array([[2.0**-70]]))(tiny)
    assert product.error >= product.value > 0


@pytest.mark.parametrize("start", [0, 1 / 16, 100_000 + 1 / 16, -3_000_000.5])
def test_float32_counts_exactly_up_to_the_reported_length(start):
    weights = create_counter_weights()
    weights[3][0] = start
    furthest = abs(start) + create_machine(weights).compute_exact_length()
    assert float(np.float32(furthest)) == furthest
    assert float(np.float32(furthest + 1)) != furthest + 1


def add_upper_layer(gates, start=0.0):
    """The small counter, under a layer of one cell with these gates. It rejects every string."""
    upper = [np.zeros((3, 4)), np.array(gates), np.ones((1, 1)), np.array([start, 0])]
    return [*create_counter_weights()[:4], *upper, np.zeros((2, 2)), np.array([0, 1.0])]


def test_the_start_of_an_upper_layer_counts_for_float32_too():
    gates = [HIGH, HIGH, HIGH, HIGH]
    assert create_machine(add_upper_layer(gates), 2).compute_exact_length() == 2**24
    assert create_machine(add_upper_layer(gates, start=1 / 1024), 2).compute_exact_length() < 2**14


@pytest.mark.parametrize("gate", range(4), ids=list("ijfo"))
def test_the_gates_of_an_upper_layer_need_their_margins_too(gate):
    def is_saturated(gates):
        machine = create_machine(add_upper_layer(gates, start=1), 2)
        return machine.step(machine.initial_states, np.array([1])).is_saturated()[0]

    gates = [HIGH, HIGH, HIGH, HIGH]
    assert is_saturated(gates)
    gates[gate] = 100
    assert not is_saturated(gates)
