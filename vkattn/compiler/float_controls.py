"""Edits to a module's floating-point rules, for the drivers that need them. They are made as a pipeline is compiled."""

import functools
import itertools
import math

from vkattn.compiler.declarations import Declarations, Number, Variable
from vkattn.compiler.spirv import (
    Decoration,
    Instruction,
    Op,
    Storage,
    header_of,
    instructions,
    to_text,
    to_words,
    with_instructions,
)

_PRESERVE_CAPABILITY, _PRESERVE_MODE = 4466, 4461  # SignedZeroInfNanPreserve
_FLOAT = Number("float", 32)
_MINUS_INFINITY, _MINUS_ZERO, _ONE = 0xFF800000, 0x80000000, 0x3F800000
_NUM_WORKGROUPS = 24  # a built-in
_GLSL, _FMA = "GLSL.std.450", 50


def computes_with_infinities(code: bytes) -> bool:
    """Whether it makes an infinity or a NaN, or tests a float for one. A test of the bits needs no guarantee."""
    declarations = Declarations(code)
    for constant, (op, (type_id, *words)) in declarations.constants.items():
        if op == Op.CONSTANT:
            is_float = declarations.number(type_id) == _FLOAT
            if words == [_MINUS_INFINITY] or (is_float and not math.isfinite(declarations.literal(constant))):
                return True
    return any(op in (Op.IS_NAN, Op.IS_INF) for op, _ in instructions(code))


def preserve_infinities(code: bytes) -> bytes:
    """Declare SignedZeroInfNanPreserve for fp32. Without it, a driver may take every float to be finite."""
    if not computes_with_infinities(code):
        return code
    body = list(instructions(code))
    entry = _index_of(body, Op.ENTRY_POINT)
    body.insert(entry + 1, Instruction(Op.EXECUTION_MODE, (body[entry].operands[1], _PRESERVE_MODE, 32)))
    after_capabilities = next(index for index, each in enumerate(body) if each.op != Op.CAPABILITY)
    body[after_capabilities:after_capabilities] = [
        Instruction(Op.CAPABILITY, (_PRESERVE_CAPABILITY,)),
        Instruction(Op.EXTENSION, to_words("SPV_KHR_float_controls")),
    ]
    return with_instructions(code, body)


def precise_as_fma(code: bytes) -> bytes:
    """Turn each `precise` sum, difference and product into an fma with the same bits: a × 1 ± b, and a × b − 0.

    For Metal, SPIRV-Cross makes those three into calls of unoptimized functions, but leaves an fma as it is. The 1 and
    the −0 are computed from the grid's size, so that Metal's compiler cannot fold them and then regroup what is left.
    """
    module = _Editor(code)
    if not any(map(module.is_precise, module.functions)):
        return code
    starts = [index for index, each in enumerate(module.functions) if each.op == Op.FUNCTION]
    functions = [module.functions[start:end] for start, end in itertools.pairwise([*starts, None])]
    module.functions = [each for function in functions for each in _with_fma(module, function)]
    return module.to_code()


def _index_of(body: list[Instruction], op: int) -> int:
    return next(index for index, each in enumerate(body) if each.op == op)


class _Editor:
    """A module with one entry point, to which declarations can be added."""

    def __init__(self, code: bytes) -> None:
        self._code = code
        self.declarations = Declarations(code)
        body = list(instructions(code))
        first_function = _index_of(body, Op.FUNCTION)
        self._head, self.functions = body[:first_function], body[first_function:]
        self._bound = header_of(code).bound

    def to_code(self) -> bytes:
        return with_instructions(self._code, self._head + self.functions, self._bound - header_of(self._code).bound)

    def is_precise(self, instruction: Instruction) -> bool:
        op, operands = instruction
        return (
            op in (Op.F_ADD, Op.F_SUB, Op.F_MUL)
            and (operands[1], Decoration.NO_CONTRACTION) in self.declarations.decorations
            and self.declarations.types[operands[0]].op in (Op.TYPE_FLOAT, Op.TYPE_VECTOR)
        )

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def type(self, op: int, *operands: int) -> int:
        found = next((each.operands[0] for each in self._head if (each.op, each.operands[1:]) == (op, operands)), None)
        if found is None:
            self._head.append(Instruction(op, (found := self.new_id(), *operands)))
        return found

    def uint(self, value: int) -> int:
        self._head.append(Instruction(Op.CONSTANT, (self.type(Op.TYPE_INT, 32, 0), result := self.new_id(), value)))
        return result

    def glsl_instructions(self) -> int:
        for op, operands in self._head:
            if op == Op.EXT_INST_IMPORT and to_text(operands[1:]) == _GLSL:
                return operands[0]
        imported = Instruction(Op.EXT_INST_IMPORT, (self.new_id(), *to_words(_GLSL)))
        self._head.insert(_index_of(self._head, Op.MEMORY_MODEL), imported)
        return imported.operands[0]

    @functools.cached_property
    def grid_size(self) -> Variable:
        """gl_NumWorkGroups, among the entry point's inputs."""
        head, decorations = self._head, self.declarations.decorations
        built_ins = {decorations.get((each.id, Decoration.BUILT_IN)): each for each in self.declarations.variables}
        variable = built_ins.get(_NUM_WORKGROUPS)
        if variable is None:
            vector = self.type(Op.TYPE_VECTOR, self.type(Op.TYPE_INT, 32, 0), 3)
            variable = Variable(self.new_id(), vector, Storage.INPUT)
            pointer = self.type(Op.TYPE_POINTER, Storage.INPUT, vector)
            head.append(Instruction(Op.VARIABLE, (pointer, variable.id, Storage.INPUT)))
            built_in = Instruction(Op.DECORATE, (variable.id, Decoration.BUILT_IN, _NUM_WORKGROUPS))
            head.insert(_index_of(head, Op.DECORATE), built_in)
        entry = _index_of(head, Op.ENTRY_POINT)
        operands = head[entry].operands
        if variable.id not in operands[2 + len(to_words(to_text(operands[2:]))) :]:
            head[entry] = Instruction(Op.ENTRY_POINT, (*operands, variable.id))
        return variable


def _with_fma(module: _Editor, function: list[Instruction]) -> list[Instruction]:
    types = sorted({each.operands[0] for each in function if module.is_precise(each)})
    if not types:
        return function
    body = list(function[: _index_of(function, Op.LABEL) + 1])
    while function[len(body)].op in (Op.VARIABLE, Op.LINE, Op.NO_LINE):  # variables must open the first block
        body.append(function[len(body)])
    rest = function[len(body) :]

    def emit(op: int, type_id: int, *operands: int) -> int:
        body.append(Instruction(op, (type_id, result := module.new_id(), *operands)))
        return result

    uint, single, grid = module.type(Op.TYPE_INT, 32, 0), module.type(Op.TYPE_FLOAT, 32), module.grid_size
    sizes, unsigned = emit(Op.LOAD, grid.type, grid.id), module.type(Op.TYPE_VECTOR, uint, 3)
    sizes = sizes if grid.type == unsigned else emit(Op.BITCAST, unsigned, sizes)
    zero = emit(Op.SHIFT_RIGHT_LOGICAL, uint, emit(Op.COMPOSITE_EXTRACT, uint, sizes, 2), module.uint(31))

    def opaque(bits: int, type_id: int) -> int:
        op, operands = module.declarations.types[type_id]
        if op == Op.TYPE_VECTOR:
            return emit(Op.COMPOSITE_CONSTRUCT, type_id, *[opaque(bits, operands[0])] * operands[1])
        value = emit(Op.BITCAST, single, emit(Op.BITWISE_OR, uint, zero, module.uint(bits)))
        return value if type_id == single else emit(Op.F_CONVERT, type_id, value)

    ones, zeros = ({type_id: opaque(bits, type_id) for type_id in types} for bits in (_ONE, _MINUS_ZERO))
    glsl = module.glsl_instructions()
    for each in rest:
        if not module.is_precise(each):
            body.append(each)
            continue
        type_id, result, a, b = each.operands
        if each.op == Op.F_SUB:
            b = emit(Op.F_NEGATE, type_id, b)
        terms = (a, b, zeros[type_id]) if each.op == Op.F_MUL else (a, ones[type_id], b)
        body.append(Instruction(Op.EXT_INST, (type_id, result, glsl, _FMA, *terms)))
    return body
