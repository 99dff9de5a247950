"""The proof that a counter machine is correct on every string, of every length.

It collects every node that a string can reach. A node far from zero becomes a ray: it stands
for all the nodes further out in its direction. The gates cannot distinguish those, since they
read c only through tanh. When no new node appears, every string is covered.
"""

import itertools
import math

import numpy as np

from paren_rnn.verification.machine import CounterMachine
from paren_rnn.verification.nodes import Nodes, create_root_node, expand_nodes
from paren_rnn.verification.result import Verification
from paren_rnn.verification.rounding import Margin

SATURATED_COUNT = 12  # From this |c| on, tanh(c) is -1 or 1.
RAY_THRESHOLD = 24  # A node becomes a ray once one of its counts passes this.
MAX_NODES = 1_500  # With more nodes than this, the proof is inconclusive.


def prove_machine(machine: CounterMachine) -> tuple[Verification, Nodes]:
    """Return how far the machine is shown to be correct, and all visited nodes."""
    gate_margin = Margin()
    output_margin = Margin()
    result = Verification(gate_margin=gate_margin, output_margin=output_margin)
    nodes = create_root_node(machine)
    visited = set(nodes.compute_keys())
    levels = []

    for length in itertools.count():  # Level n covers all the strings of length n.
        levels.append(nodes)
        result.state_count += len(nodes)
        _update_output_margin(machine, nodes, output_margin)
        result.inconclusive_reason = output_margin.describe_violation("logit difference")
        if result.inconclusive_reason:
            break
        result.right_up_to = length
        if result.state_count > MAX_NODES:
            result.inconclusive_reason = f"out of budget after {result.state_count:,} states"
            break

        nodes = expand_nodes(machine, nodes, gate_margin)
        result.inconclusive_reason = gate_margin.describe_violation("gate")
        if result.inconclusive_reason:
            break
        nodes = _select_unvisited(_normalize_rays(nodes), visited)
        if not len(nodes):
            result.right_up_to = math.inf
            result.exact_length = machine.compute_exact_length()
            break
    return result, Nodes.concatenate_groups(levels)


def _update_output_margin(machine: CounterMachine, nodes: Nodes, margin: Margin) -> None:
    """Record each logit difference, signed so that a misclassification is negative."""
    differences = machine.compute_logit_differences(nodes.states)
    margin.update_minimum(nodes.label_signs * differences.value, differences.error)
    for row in np.flatnonzero(nodes.is_ray).tolist():
        ray = nodes.select_rows([row])
        differences = machine.compute_ray_logit_differences(ray.states, ray.c_direction)
        margin.update_minimum(ray.label_signs * differences.value, differences.error)


def _normalize_rays(nodes: Nodes) -> Nodes:
    """Turn far nodes into rays, and shift each ray to start where tanh saturates."""
    # The depth is a count like any c, so it becomes the last column.
    counts = np.column_stack([nodes.c, nodes.depth])
    directions = np.column_stack([nodes.c_direction, nodes.depth_direction])

    becomes_a_ray = ~nodes.is_ray & (np.abs(counts) > RAY_THRESHOLD).any(axis=1)
    outwards = np.sign(counts) * (np.abs(counts) >= SATURATED_COUNT)
    directions[becomes_a_ray] = outwards[becomes_a_ray]

    # Of the counts that move along a ray, the one nearest to zero must stay saturated.
    nearest = np.min(counts * directions, axis=1, where=directions != 0, initial=2**24)
    counts -= np.floor(nearest - SATURATED_COUNT)[:, None] * directions
    shifted = Nodes(
        c=counts[:, :-1],
        m=nodes.m,
        m_error=nodes.m_error,
        depth=counts[:, -1],
        c_direction=directions[:, :-1],
        depth_direction=directions[:, -1],
    )

    # If a ray has shifted outwards, its former first state becomes a node of its own.
    detached = nodes.select_rows(nearest < SATURATED_COUNT)
    detached.c_direction[:] = 0
    detached.depth_direction[:] = 0
    return Nodes.concatenate_groups([shifted, detached])


def _select_unvisited(nodes: Nodes, visited: set[bytes]) -> Nodes:
    """Return the new nodes, and add them to `visited`."""
    rows = []
    for row, key in enumerate(nodes.compute_keys()):
        if key not in visited:
            visited.add(key)
            rows.append(row)
    return nodes.select_rows(rows)
