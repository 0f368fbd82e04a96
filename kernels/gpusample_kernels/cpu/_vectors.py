"""A Numba type for SIMD vectors, so that a CPU kernel reads like its Triton twin.

Numba widens 32-bit integers to 64 bits, and LLVM then vectorises at half width or not at all. `Vector` is an LLVM
vector of a fixed element type, which LLVM splits into whatever registers the machine has. Arithmetic wraps, and a
scalar beside a vector is converted to its type and repeated. The functions here also take plain scalars.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

Vector = Any  # in annotations: a vector, or a scalar that stands for one

_I32, _I64 = ir.IntType(32), ir.IntType(64)


class _Kind(types.Type):
    """A vector's type to Numba."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(_Kind)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Kind) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


def _element(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, _Kind) else types.unliteral(kind)


def _shaped(dtype: Any, *kinds: Any) -> Any:
    """`dtype` in the shape of the first vector among `kinds`, or alone if there is none."""
    return next((_Kind(dtype, kind.count) for kind in kinds if isinstance(kind, _Kind)), dtype)


def _common(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, _Kind)), _element(kinds[0]))


@lower_cast(types.Number, _Kind)
def _repeat(context: Any, builder: Any, source: Any, target: _Kind, value: Any) -> Any:
    value = context.cast(builder, value, source, target.dtype)
    first = builder.insert_element(ir.VectorType(value.type, target.count)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, target.count)(None))


def _operator(function: Callable[..., Any], on_integers: str, on_floats: str = "", relation: str = "") -> None:
    @type_callable(function)
    def type_it(_: Any) -> Any:
        def result(a: Any, b: Any) -> Any:
            if isinstance(a, _Kind) or isinstance(b, _Kind):
                return _shaped(types.boolean, a, b) if relation else _common(a, b)
            return None

        return result

    @lower_builtin(function, _Kind, types.Any)
    @lower_builtin(function, types.Number, _Kind)
    def lower_it(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _common(*signature.args)
        operands = (context.cast(builder, *pair, kind) for pair in zip(values, signature.args, strict=True))
        emit = getattr(builder, on_floats if kind.dtype == types.float64 else on_integers)
        return emit(*([relation] if relation else []), *operands)


for _function, *_instructions in (
    (operator.add, "add", "fadd"),
    (operator.sub, "sub", "fsub"),
    (operator.mul, "mul", "fmul"),
    (operator.truediv, "", "fdiv"),
    (operator.floordiv, "udiv"),
    (operator.mod, "urem"),
    (operator.and_, "and_"),
    (operator.or_, "or_"),
    (operator.xor, "xor"),
    (operator.lshift, "shl"),
    (operator.rshift, "lshr"),
    (operator.lt, "icmp_unsigned", "fcmp_ordered", "<"),
    (operator.le, "icmp_unsigned", "", "<="),
    (operator.gt, "icmp_unsigned", "", ">"),
    (operator.ge, "icmp_unsigned", "", ">="),
    (operator.eq, "icmp_unsigned", "", "=="),
):
    _operator(_function, *_instructions)


def _shuffle(builder: Any, a: Any, b: Any, elements: Iterable[int]) -> Any:
    """The given elements of `a` followed by `b`."""
    elements = list(elements)
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(elements))(elements))


def _join(builder: Any, even: Any, odd: Any, half: int) -> Any:
    """Alternate the low (0) or high (1) halves of two uint64 vectors."""
    count = 2 * even.type.count
    even, odd = (builder.bitcast(x, ir.VectorType(_I32, count)) for x in (even, odd))
    return _shuffle(builder, even, odd, (i // 2 * 2 + half + i % 2 * count for i in range(count)))


def _split(builder: Any, x: Any) -> tuple[Any, Any]:
    """The even and the odd elements of a uint32 vector, as uint64."""
    count = x.type.count // 2
    wide = ir.VectorType(_I64, count)
    pairs = builder.bitcast(x, wide)
    return builder.and_(pairs, wide([2**32 - 1] * count)), builder.lshr(pairs, wide([32] * count))


def _narrow(builder: Any, x: Any, _: Any) -> Any:
    """uint32 vectors keep their elements in the order 0, n/2, 1, n/2 + 1, ..., so that none has to cross a register.

    `widen` undoes that. A condition made from elements of one width therefore cannot select elements of the other.
    """
    count = x.type.count
    first, second = (_shuffle(builder, x, x, half) for half in (range(count // 2), range(count // 2, count)))
    return _join(builder, first, second, 0)


def _widen(builder: Any, x: Any, _: Any) -> Any:
    return _shuffle(builder, *_split(builder, x), range(x.type.count))


def _conversion(dtype: Any, instruction: str, on_vectors: Callable[..., Any] | None = None) -> Any:
    @intrinsic
    def convert(_: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            special = on_vectors if isinstance(x, _Kind) else None
            target = context.get_value_type(signature.return_type)
            return (special or getattr(ir.IRBuilder, instruction))(builder, values[0], target)

        return _shaped(dtype, x)(x), emit

    return convert


narrow = _conversion(types.uint32, "trunc", _narrow)
widen = _conversion(types.uint64, "zext", _widen)
truncate = _conversion(types.uint32, "trunc")  # these four keep the order of memory, unlike those two
extend = _conversion(types.uint64, "zext")
as_uint8 = _conversion(types.uint8, "trunc")
as_uint16 = _conversion(types.uint16, "zext")
as_float = _conversion(types.float64, "bitcast")
as_bits = _conversion(types.uint64, "bitcast")


@intrinsic(prefer_literal=True)
def arange(_: Any, count: Any) -> Any:
    """0, 1, ... as uint64. `count` is a constant."""
    size = count.literal_value
    return _Kind(types.uint64, size)(count), lambda *_: ir.VectorType(_I64, size)(list(range(size)))


@intrinsic(prefer_literal=True)
def on_stack(_: Any, words: Any) -> Any:
    """The address of a constant number of 8-byte words. They last until the helper that asks for them returns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            return builder.ptrtoint(builder.alloca(ir.ArrayType(_I64, words.literal_value)), _I64)

    return types.uint64(words), emit


def _instruction(signature_for: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function that emits LLVM into one that kernels call. Its arguments are first cast to its signature."""

    def define(emit: Callable[..., Any]) -> Any:
        def typed(_: Any, *kinds: Any) -> Any:
            return signature_for(*kinds), lambda context, builder, signature, values: emit(builder, *values)

        return intrinsic(functools.wraps(emit)(typed))

    return define


@_instruction(lambda chosen, a, b: (kind := _shaped(_element(_common(a, b)), a, b, chosen))(chosen, kind, kind))
def where(builder: Any, chosen: Any, a: Any, b: Any) -> Any:
    return builder.select(chosen, a, b)


@_instruction(lambda a, b: (kind := _common(a, b))(kind, kind))
def minimum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.icmp_unsigned("<", x, y), x, y)


@_instruction(lambda a, b: (kind := _common(a, b))(kind, kind))
def mulhi(builder: Any, x: Any, y: Any) -> Any:
    """The high half of the unsigned product."""
    bits = getattr(x.type, "element", x.type).width
    wide, shift = ir.IntType(2 * bits), bits
    if isinstance(x.type, ir.VectorType):
        if bits == 32:
            even, odd = map(builder.mul, _split(builder, x), _split(builder, y))
            return _join(builder, even, odd, 1)
        wide, shift = ir.VectorType(wide, x.type.count), [bits] * x.type.count
    product = builder.mul(builder.zext(x, wide), builder.zext(y, wide))
    return builder.trunc(builder.lshr(product, wide(shift)), x.type)


@_instruction(types.boolean)
def any_of(builder: Any, condition: Any) -> Any:
    word = ir.IntType(getattr(condition.type, "count", 1))
    return builder.icmp_unsigned("!=", builder.bitcast(condition, word), word(0))


@_instruction(types.uint64)
def total(builder: Any, x: Any) -> Any:
    """The sum of uint64 elements."""
    kind, name = ir.FunctionType(_I64, [x.type]), f"llvm.vector.reduce.add.v{x.type.count}i64"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [x])


@_instruction(lambda x, i: x.dtype(x, i))
def element(builder: Any, x: Any, i: Any) -> Any:
    return builder.extract_element(x, i)


@_instruction(lambda table, indices: table(table, indices))
def pick(builder: Any, table: Any, indices: Any) -> Any:
    """table[i] for each i. LLVM turns these steps into a byte shuffle where the processor has one."""
    result = table
    for i in map(_I32, range(table.type.count)):
        result = builder.insert_element(result, builder.extract_element(table, builder.extract_element(indices, i)), i)
    return result


def _load(builder: Any, address: Any, like: Any) -> Any:
    """The value at `address`, of the type of `like`."""
    return builder.load(builder.inttoptr(address, like.type.as_pointer()), align=1)


read = _instruction(lambda address, like: like(address, like))(_load)


@_instruction(types.none)
def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


@_instruction(lambda addresses, like: _shaped(like, addresses)(addresses, like))
def gather(builder: Any, addresses: Any, like: Any) -> Any:
    """The value at each address, of the type of the scalar `like`."""
    if not isinstance(addresses.type, ir.VectorType):
        return _load(builder, addresses, like)
    result = ir.VectorType(like.type, addresses.type.count)(ir.Undefined)
    for i in map(_I32, range(addresses.type.count)):
        result = builder.insert_element(result, _load(builder, builder.extract_element(addresses, i), like), i)
    return result


@_instruction(types.none)
def prefetch(builder: Any, addresses: Any) -> None:
    """Start to fetch each address into the cache."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    each = [builder.extract_element(addresses, _I32(i)) for i in range(getattr(addresses.type, "count", 0))]
    for address in each or [addresses]:
        pointer = builder.inttoptr(address, cgutils.voidptr_t)
        builder.call(fetch, [pointer, _I32(0), _I32(3), _I32(1)])  # to read, keep in every level, as data


@_instruction(types.none)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    cgutils.raw_memcpy(builder, *(builder.inttoptr(one, cgutils.voidptr_t) for one in (target, source)), size, 1)
