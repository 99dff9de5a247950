"""The bounded search: verify a counter machine on every string, up to some length."""

from array import array

from paren_rnn.verification.machine import CounterMachine
from paren_rnn.verification.nodes import create_root_node, expand_nodes
from paren_rnn.verification.result import LengthCallback, Verification, ignore_length
from paren_rnn.verification.rounding import Margin

NODES_PER_LEVEL = 40  # Each level refunds this many. A model that counts only depth needs fewer.


def search_machine(
    machine: CounterMachine, up_to: int, max_bytes: int, on_length: LengthCallback = ignore_length
) -> Verification:
    """Search breadth-first. Level n covers all 2**n strings of length n.

    After an insufficient margin, no further length counts as verified. The search continues,
    since it may still find a counterexample.
    """
    gate_margin = Margin()
    output_margin = Margin()
    result = Verification(gate_margin=gate_margin, output_margin=output_margin)
    nodes = create_root_node(machine)
    parents = array("I", [0])  # Each node has twice its parent's index, plus 1 if it read ")".

    bytes_per_node = len(nodes.compute_keys()[0]) // 2 + 100
    max_nodes = max_bytes // bytes_per_node
    remaining_nodes = max_nodes
    visited = _BoundedSet(capacity=max_nodes // 2)
    reason = None

    for length in range(up_to + 1):
        on_length(length)
        result.state_count = len(parents)
        first_index = len(parents) - len(nodes)
        differences = machine.compute_logit_differences(nodes.states)
        distances = nodes.label_signs * differences.value
        is_misclassified = distances < -differences.error
        if is_misclassified.any():
            index = first_index + int(is_misclassified.argmax())
            result.counterexample = _decode_path(parents, index)
            break
        output_margin.update_minimum(distances, differences.error)
        reason = reason or output_margin.describe_violation("logit difference")
        if not reason:
            result.right_up_to = length
        if length == up_to:
            break

        remaining_nodes = min(max_nodes, remaining_nodes + NODES_PER_LEVEL) - len(nodes)
        if remaining_nodes < 2 * len(nodes):
            reason = reason or f"out of budget after {result.state_count:,} states"
            break
        nodes = expand_nodes(machine, nodes, gate_margin)
        reason = reason or gate_margin.describe_violation("gate")
        new_rows = [row for row, key in enumerate(nodes.compute_keys()) if visited.add_key(key)]
        parents.extend(2 * first_index + row for row in new_rows)
        nodes = nodes.select_rows(new_rows)
    result.inconclusive_reason = reason
    return result


def _decode_path(parents: array, index: int) -> str:
    """Return the string that leads to a node, by following its parents back to the root."""
    characters = []
    while index:
        index, is_close = divmod(parents[index], 2)
        characters.append(")" if is_close else "(")
    return "".join(reversed(characters))


class _BoundedSet:
    """A set that evicts its least recently used keys. An evicted node is just searched again."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._recent: set[bytes] = set()
        self._older: set[bytes] = set()

    def add_key(self, key: bytes) -> bool:
        """Add a key, and return whether it is new."""
        if key in self._recent:
            return False
        if len(self._recent) >= self._capacity:
            self._older = self._recent
            self._recent = set()
        self._recent.add(key)
        return key not in self._older
