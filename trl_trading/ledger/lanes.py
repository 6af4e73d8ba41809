"""SIMD values for Numba: one number, or one flag, for each of `WIDTH` accounts.

Within an account, each step of the market model waits for the one before, so Numba's own vectoriser
gains little. The kernel instead moves `WIDTH` accounts at once, and is about four times as fast.
Arithmetic, comparisons, `abs`, `minimum` and `maximum` work on them as they do on NumPy's arrays.
Each lane has the bits that it would have alone, on any processor. With `NUMBA_DISABLE_JIT=1`, those
of `numpy_lanes` take their place, so that a debugger and coverage work.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import config, from_dtype, types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from trl_trading.ledger import numpy_lanes
from trl_trading.ledger.numpy_lanes import WIDTH

minimum: Any = min
maximum: Any = max
Floats: TypeAlias = Any  # `WIDTH` float64s
Mask: TypeAlias = Any  # `WIDTH` flags, each as an int64 of all ones or all zeros
_SCALARS = (types.Number, types.Boolean, types.IntEnumMember)


class _Lanes(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        takes = _SCALARS if self == _FLOATS else types.Boolean
        return Conversion.safe if isinstance(other, takes) else None


_FLOATS, _MASK = _Lanes("floats"), _Lanes("mask")
_INTEGER, _INDEX = ir.IntType(64), ir.IntType(32)
_VECTORS = {_FLOATS: ir.VectorType(ir.DoubleType(), WIDTH), _MASK: ir.VectorType(_INTEGER, WIDTH)}
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTORS[kind]))


class _Record(types.Record):
    """A NumPy record whose fields of `WIDTH` floats or integers are read as lanes."""

    def __init__(self, dtype: np.dtype) -> None:
        self._numpy, fields = dtype, []
        for name, (kind, offset) in dict(dtype.fields or {}).items():  # type: ignore[misc]
            lanes = _FLOATS if kind.base == np.float64 else _MASK
            fields.append(
                (name, {"type": lanes if kind.shape else from_dtype(kind), "offset": offset})
            )
        super().__init__(fields, dtype.itemsize, aligned=False)

    @property
    def dtype(self) -> np.dtype:
        return self._numpy


register_model(_Record)(models.RecordModel)


def record_dtype(floats: str, masks: str = "", **shared: str) -> np.dtype:
    """Make a record of these lanes, and of scalars that all lanes share, by their NumPy type."""
    groups = [(floats, ("f8", WIDTH)), (masks, ("i8", WIDTH)), *((v, k) for k, v in shared.items())]
    fields = [(name, kind) for names, kind in groups for name in names.split()]
    padding = -np.dtype(fields).itemsize % (8 * WIDTH)
    return np.dtype([*fields, *((f"_{byte}", "u1") for byte in range(padding))])


def records(dtype: np.dtype, *shape: int) -> np.ndarray:
    """Return zeroed records, with every field of lanes in one cache line."""
    size, line = dtype.itemsize * int(np.prod(shape)), 8 * WIDTH
    memory = np.zeros(size + line, np.uint8)
    start = -memory.ctypes.data % line
    return np.ndarray(shape, dtype, memory, start)


def records_type(array: np.ndarray) -> Any:
    return types.Array(_Record(array.dtype), array.ndim, "C")


def _vector(builder: Any, values: list[Any]) -> Any:
    vector = ir.Constant(ir.VectorType(values[0].type, WIDTH), ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, _INDEX(lane))
    return vector


def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    source = source.dtype if isinstance(source, types.IntEnumMember) else source
    if target == _FLOATS:
        value = context.cast(builder, value, source, types.float64)
    else:
        value = builder.sext(context.cast(builder, value, source, types.boolean), _INTEGER)
    blank = ir.Constant(_VECTORS[target], ir.Undefined)
    first = ir.Constant(ir.VectorType(_INDEX, WIDTH), None)
    return builder.shuffle_vector(builder.insert_element(blank, value, _INDEX(0)), blank, first)


for _scalar in _SCALARS:
    lower_cast(_scalar, _Lanes)(_broadcast)


def _flags(builder: Any, mask: Any) -> Any:
    return builder.icmp_signed("<", mask, ir.Constant(mask.type, None))


def _llvm(builder: Any, name: str, value: Any) -> Any:
    kind = ir.FunctionType(value.type, [value.type])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(function, [value])


def _define(function: Any, takes: Any, gives: Any, emit: Callable[..., Any], count: int) -> None:
    """Let `function` take `count` lanes, or scalars beside them."""

    def typed(*given: Any) -> Any:
        fits = all(each == takes or takes.can_convert_from(None, each) for each in given)
        return gives if fits and takes in given else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(context.cast(builder, *pair, takes) for pair in pairs))

    if count == 1:
        type_callable(function)(lambda context: lambda one: typed(one))
        lower_builtin(function, _Lanes)(lower)
        return
    type_callable(function)(lambda context: lambda one, other: typed(one, other))
    lower_builtin(function, _Lanes, _Lanes)(lower)
    for scalar in _SCALARS:
        lower_builtin(function, _Lanes, scalar)(lower)
        lower_builtin(function, scalar, _Lanes)(lower)


def _comparison(sign: str) -> Callable[..., Any]:
    compare = ir.IRBuilder.fcmp_unordered if sign == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda builder, *pair: builder.sext(compare(builder, sign, *pair), _VECTORS[_MASK])


def _extreme(sign: str) -> Callable[..., Any]:
    """Like Python's `min` and `max`, these keep a NaN that comes first."""
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, b, a), b, a)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _each in _name, f"i{_name}":
        _define(getattr(operator, _each), _FLOATS, _FLOATS, getattr(ir.IRBuilder, _instruction), 2)
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), _FLOATS, _MASK, _comparison(_sign), 2)
for _name, _instruction in {"and_": "and_", "iand": "and_", "or_": "or_", "ior": "or_"}.items():
    _define(getattr(operator, _name), _MASK, _MASK, getattr(ir.IRBuilder, _instruction), 2)
_define(min, _FLOATS, _FLOATS, _extreme("<"), 2)
_define(max, _FLOATS, _FLOATS, _extreme(">"), 2)
_define(operator.invert, _MASK, _MASK, ir.IRBuilder.not_, 1)
_define(operator.neg, _FLOATS, _FLOATS, ir.IRBuilder.fneg, 1)
_define(abs, _FLOATS, _FLOATS, lambda builder, value: _llvm(builder, "fabs", value), 1)


@intrinsic
def sqrt(typing: Any, value: Any) -> Any:
    return _FLOATS(_FLOATS), lambda _, builder, __, given: _llvm(builder, "sqrt", *given)


@intrinsic
def trunc(typing: Any, value: Any) -> Any:
    return _FLOATS(_FLOATS), lambda _, builder, __, given: _llvm(builder, "trunc", *given)


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.select(_flags(builder, given[0]), *given[1:])

    return _FLOATS(_MASK, _FLOATS, _FLOATS), emit


@intrinsic
def any_of(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        bits = builder.bitcast(_flags(builder, given[0]), ir.IntType(WIDTH))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(_MASK), emit


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return _FLOATS(), lambda *_: ir.Constant(_VECTORS[_FLOATS], list(map(float, range(WIDTH))))


@intrinsic
def lane(typing: Any, value: Any, number: Any) -> Any:
    """Return one lane's number."""
    return types.float64(
        _FLOATS, types.intp
    ), lambda _, builder, __, given: builder.extract_element(*given)


def _cells(context: Any, builder: Any, kind: Any, table: Any, rows: Any, column: Any) -> list[Any]:
    array = context.make_array(kind)(context, builder, table)
    width, numbers = builder.extract_value(array.shape, 1), builder.fptosi(rows, _VECTORS[_MASK])
    starts = (builder.mul(builder.extract_element(numbers, _INDEX(n)), width) for n in range(WIDTH))
    return [builder.gep(builder.gep(array.data, [start]), [column]) for start in starts]


@intrinsic
def take(typing: Any, table: Any, rows: Any, column: Any) -> Any:
    """Return `table[rows, column]`, of a C-contiguous table. No index is checked."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = _vector(
            builder, [builder.load(each) for each in _cells(context, builder, table, *given)]
        )
        if table.dtype == types.boolean:
            flags = builder.icmp_unsigned("!=", values, ir.Constant(values.type, None))
            return builder.sext(flags, _VECTORS[_MASK])
        return values if table.dtype == types.float64 else builder.sitofp(values, _VECTORS[_FLOATS])

    assert table.ndim == 2 and table.layout == "C"
    return (_MASK if table.dtype == types.boolean else _FLOATS)(table, _FLOATS, types.intp), emit


@intrinsic
def put(typing: Any, table: Any, rows: Any, column: Any, values: Any) -> Any:
    """Set `table[rows, column]`, in a table of float64 or bool."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        *place, vector = given
        if values == _MASK:
            vector = builder.zext(_flags(builder, vector), ir.VectorType(ir.IntType(8), WIDTH))
        for number, cell in enumerate(_cells(context, builder, table, *place)):
            builder.store(builder.extract_element(vector, _INDEX(number)), cell)

    assert table.ndim == 2 and table.layout == "C"
    return types.void(table, _FLOATS, types.intp, values), emit


if config.DISABLE_JIT:
    globals().update({name: getattr(numpy_lanes, name) for name in numpy_lanes.__all__})
