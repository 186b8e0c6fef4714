"""Simplifies a program. A driver would do most of this too, but only after inlining each step for every score."""

import operator
from collections.abc import Callable

import numpy as np

from vkattn.core.expressions.program import Input, Node, Op, Step, in_order

_ON_INTEGERS: dict[Op, Callable[[int, int], int]] = {
    Op.INT_ADD: operator.add,
    Op.INT_SUBTRACT: operator.sub,
    Op.INT_MULTIPLY: operator.mul,
    Op.INT_LESS: operator.lt,
    Op.INT_EQUAL: operator.eq,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
}
_RIGHT_IDENTITIES = {Op.INT_ADD: 0, Op.INT_SUBTRACT: 0, Op.INT_MULTIPLY: 1, Op.INT_FLOOR_DIVIDE: 1, Op.OR: 0, Op.XOR: 0}
_MANTISSA, _ONE = 0x7FFFFF, 0x3F800000  # in the bits of a float
_COMMUTATIVE = (Op.INT_ADD, Op.INT_MULTIPLY, Op.INT_EQUAL, Op.AND, Op.OR, Op.XOR)
_COMPARISONS = (Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.INT_LESS, Op.INT_EQUAL)


def folded(result: Node, replaced: Callable[[Input], Node]) -> Node:
    """A node of the same value as `result`, in which each input is `replaced`."""
    new: dict[Node, Node] = {}
    bools: set[Node] = {0, 1}
    for node in in_order(result):
        if isinstance(node, Step):
            step = new[node] = _simplest(node.op, [new[operand] for operand in node.operands], bools)
            if isinstance(step, Step) and (
                step.op in _COMPARISONS or (step.op in (Op.AND, Op.OR, Op.XOR) and bools.issuperset(step.operands))
            ):
                bools.add(step)
        else:
            new[node] = replaced(node) if isinstance(node, Input) else node
    return new[result]


def _simplest(op: Op, operands: list[Node], bools: set[Node]) -> Node:
    if op == Op.SELECT and isinstance(operands[0], int):
        return operands[1 if operands[0] else 2]
    if op in _COMMUTATIVE and isinstance(operands[0], int):
        operands = operands[::-1]
    if len(operands) == 2 and isinstance(literal := operands[1], int):
        other = operands[0]
        if isinstance(other, int) and op in _ON_INTEGERS:
            return int(_ON_INTEGERS[op](_signed(other), _signed(literal))) & 0xFFFFFFFF
        if _RIGHT_IDENTITIES.get(op) == literal or (op == Op.AND and literal == 1 and other in bools):
            return other
        if op == Op.XOR and isinstance(other, Step) and other.op == Op.XOR and other.operands[1] == literal:
            return other.operands[0]
        if op == Op.INT_FLOOR_DIVIDE and _signed(literal) > 0 and literal.bit_count() == 1:
            return Step(Op.SHIFT_RIGHT, (other, literal.bit_length() - 1))
        if op == Op.DIVIDE and literal & _MANTISSA == 0 and 0 < (exponent := literal >> 23 & 255) < 254:
            return Step(Op.MULTIPLY, (other, literal + (254 - 2 * exponent << 23)))  # a power of two
    return Step(op, tuple(operands))


def with_reciprocals(result: Node, varying: Node) -> Node:
    """`result`, where a quotient whose dividend alone depends on `varying` is a product with a reciprocal.

    That may change its last bit, but takes an exact division, which is slow, out of a loop over `varying`.
    """
    new: dict[Node, Node] = {}
    varies = {varying}
    for node in in_order(result):
        new[node] = node
        if isinstance(node, Step):
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = Step(node.op, operands)
            if not varies.isdisjoint(node.operands):
                varies.add(node)
                if node.op == Op.DIVIDE and node.operands[1] not in varies:
                    new[node] = Step(Op.MULTIPLY, (operands[0], _reciprocal(operands[1])))
    return new[result]


def _reciprocal(divisor: Node) -> Node:
    if not isinstance(divisor, int):
        return Step(Op.DIVIDE, (_ONE, divisor))
    with np.errstate(all="ignore"):
        return int((np.float32(1) / np.uint32(divisor).view(np.float32)).view(np.uint32))


def _signed(bits: int) -> int:
    return bits - (bits >> 31 << 32)
