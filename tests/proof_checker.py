"""An independent checker, in NumPy alone, of the certificate that a network is always correct.

The proof is an induction: the start is in a set of states, no token leads out of the set, and
every prediction in it is correct. All sums are in float64, so two float32 effects are left out: the
rounding of the head, and a cell that stops counting at 2**24.
"""

from collections import namedtuple

import numpy as np

# A node stands for (c + k * c_direction, m, depth + k * depth_direction) for every integer k >= 0.
Node = namedtuple("Node", ["c", "m", "depth", "c_direction", "depth_direction"])

TOKENS = {"(": ([0.0, 1.0, 0.0], 1), ")": ([0.0, 0.0, 1.0], -1)}  # The input and the depth change.
SATURATED_COUNT = 10  # In float32, tanh rounds to 1 from just above 9.
TOLERANCE = 1e-4  # Two m's this close count as one, so no gate or output may tell them apart.


def find_violations(weights, layers, nodes) -> list[str]:
    """Return why the certificate is not a proof. An empty list means that it is one."""
    weights = [np.asarray(array, dtype=np.float64) for array in weights]
    table = Node(*(np.asarray(nodes[name], dtype=np.float64) for name in Node._fields))
    if not all(np.isfinite(array).all() for array in [*weights, *table]):
        return ["a number is not finite"]
    stack = [weights[at : at + 4] for at in range(0, 4 * layers, 4)]
    head = [weights[at : at + 2] for at in range(4 * layers, len(weights), 2)]

    violations = []
    c, m = np.hstack([initial.reshape(2, -1) for *_, initial in stack])
    if not _contains_state(table, Node(c, m, 0, np.zeros_like(c), 0), 0):
        violations.append("the start is not in the set")
    for index, row in enumerate(zip(*table, strict=True)):
        for violation in _find_node_violations(stack, head, table, Node(*row)):
            violations.append(f"node {index}: {violation}")
    return violations


def _find_node_violations(stack, head, table, node):
    if not _is_legitimate(node):
        yield "not a legitimate state or ray"
        return
    for token in TOKENS:
        successor = _compute_successor(stack, node, token)
        if successor is None:
            yield f"the gates are not hard on '{token}'"
        elif not _contains_node(table, successor):
            yield f"'{token}' leads out of the set"
    top_units = len(stack[-1][2])
    yield from _find_output_violations(head, node, top_units)


def _is_legitimate(node):
    """Whether all the states of the node behave alike, so that one step covers them all."""
    moving = node.c_direction != 0
    outwards = node.c[moving] * node.c_direction[moving]
    if not np.isin(node.c_direction, (-1, 0, 1)).all() or (outwards - 1 < SATURATED_COUNT).any():
        return False
    if node.depth_direction == 0:
        return node.depth >= -1
    # From depth 1 upwards no string is balanced, and none closes too much on the next token.
    return node.depth_direction == 1 and node.depth >= 1


def _compute_sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


def _compute_successor(stack, node, token):
    """The successor of the node, or None if the soft equations differ from the hard ones."""
    x, change = TOKENS[token]
    x_error = np.zeros(len(x))
    parts = []
    end = 0
    for kernel, bias, projection, _ in stack:
        cells = slice(end, end + len(projection))
        end = cells.stop
        m_error = np.full(len(projection), TOLERANCE)
        z = np.concatenate([x, node.m[cells]]) @ kernel + bias
        slack = np.concatenate([x_error, m_error]) @ np.abs(kernel)
        i, j, f, o = z.reshape(4, -1)
        retained = node.c[cells] * (f + 1 > 0)
        added = np.sign(j) * (i > 0)
        c = retained + added
        output = np.tanh(c) * (o > 0)
        # The gates are monotonic, so the two extremes cover every m within the tolerance.
        for extreme in (z - slack, z + slack):
            soft_i, soft_j, soft_f, soft_o = extreme.reshape(4, -1)
            same = _compute_sigmoid(soft_f + 1) * node.c[cells] == retained
            same &= _compute_sigmoid(soft_i) * np.tanh(soft_j) == added
            same &= _compute_sigmoid(soft_o) * np.tanh(c) == output
            if not same.all():
                return None
        x = output @ projection
        x_error = m_error
        parts.append([c, x, node.c_direction[cells] * (f + 1 > 0)])
    c, m, c_direction = np.hstack(parts)
    depth = -1 if node.depth == -1 else node.depth + change
    return Node(c, m, depth, c_direction, node.depth_direction)


def _find_offsets(table, node, k):
    """The rows whose line, taken both ways, meets state k of the node, and at which step."""
    rows = np.flatnonzero((np.abs(table.m - node.m) <= TOLERANCE).all(axis=1))
    c_gap = node.c + k * node.c_direction - table.c[rows]
    depth_gap = node.depth + k * node.depth_direction - table.depth[rows]
    gap = np.column_stack([c_gap, depth_gap])
    direction = np.column_stack([table.c_direction[rows], table.depth_direction[rows]])
    moving = np.maximum(np.count_nonzero(direction, axis=1), 1)
    steps = np.round((gap * direction).sum(axis=1) / moving)
    meets = (gap == steps[:, None] * direction).all(axis=1)
    return rows[meets], steps[meets]


def _contains_state(table, node, k):
    """Whether state k of the node is in the set."""
    _, steps = _find_offsets(table, node, k)
    return (steps >= 0).any()


def _contains_node(table, node):
    """Whether every state of the node is in the set."""
    if not node.c_direction.any() and node.depth_direction == 0:
        return _contains_state(table, node, 0)
    rows, steps = _find_offsets(table, node, 0)
    parallel = (table.c_direction[rows] == node.c_direction).all(axis=1)
    parallel &= table.depth_direction[rows] == node.depth_direction
    if not parallel.any():
        return False
    # The states before the nearest parallel ray begins have to be found one by one.
    before = int(-steps[parallel].max())
    return all(_contains_state(table, node, k) for k in range(before))


def _split_at_breakpoints(first, last, value, slope):
    """Cut value + k * slope, for integer k from first to last, into pieces where ReLU is linear."""
    # A unit has its final sign from the first integer k after its root.
    breakpoints = np.floor(-value / np.where(slope == 0, 1, slope)) + 1
    inside = (slope != 0) & (breakpoints > first) & (breakpoints <= last)
    starts = [first, *np.unique(breakpoints[inside])]
    ends = [start - 1 for start in starts[1:]] + [last]
    for start, end in zip(starts, ends, strict=True):
        active = np.where(slope == 0, value > 0, (start >= breakpoints) == (slope > 0))
        yield start, end, value * active, slope * active


def _find_output_violations(head, node, units):
    zeros = np.zeros(units)
    value = np.concatenate([node.c[-units:], node.m[-units:]])
    slope = np.concatenate([node.c_direction[-units:], zeros])
    error = np.concatenate([zeros, zeros + TOLERANCE])
    pieces = [(0, np.inf, value, slope)]
    for index, (kernel, bias) in enumerate(head):
        if index > 0:
            pieces = [part for piece in pieces for part in _split_at_breakpoints(*piece)]
        pieces = [(first, last, v @ kernel + bias, s @ kernel) for first, last, v, s in pieces]
        error = error @ np.abs(kernel)  # ReLU never widens an error.

    # The margin is how far the correct logit is above the wrong one.
    sides = np.array([1, -1]) if node.depth == 0 else np.array([-1, 1])
    for first, last, value, slope in pieces:
        margin = value @ sides
        growth = slope @ sides
        worst = last if growth < 0 else first
        if not margin + worst * growth > error.sum():
            yield f"the output is wrong or too close for some k from {first:.0f} to {last:.0f}"
            return
