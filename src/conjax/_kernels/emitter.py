"""Emits LLVM IR from Python expressions.

An operator on a `Value` appends one instruction to its `Emitter`, so the same Python function
emits scalar code for a GPU thread and SIMD code for a CPU. Python's `range` unrolls a loop, and
`Emitter.loop` emits one that runs in the kernel.
"""

import contextlib
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np

BOOL = "i1"
INDEX = "i64"
POINTER = "ptr"
FLOAT32 = "float"
FLOAT64 = "double"

ELEMENT_TYPES = {np.dtype(bool): "i8", np.dtype("f4"): FLOAT32, np.dtype("f8"): FLOAT64}
"""The LLVM type in which XLA stores each dtype."""

type Index = Value | int
type Operand = Value | float


def get_vector_type(scalar_type: str, lane_count: int) -> str:
    return f"<{lane_count} x {scalar_type}>" if lane_count > 1 else scalar_type


def get_scalar_type(type_: str) -> str:
    return type_.rstrip(">").rpartition(" x ")[2]


def get_scalar_size(type_: str) -> int:
    """In bytes."""
    return {"i8": 1, "i32": 4, FLOAT32: 4}.get(get_scalar_type(type_), 8)


def get_lane_count(type_: str) -> int:
    return int(type_.lstrip("<").rpartition(" x ")[0] or 1)


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a SIMD vector. Products and sums of floats may contract to an FMA."""

    emitter: "Emitter"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A Value is known only at run time. Use `Emitter.select` or `when`.")

    @property
    def scalar_type(self) -> str:
        return get_scalar_type(self.type)

    def get_type_with(self, scalar_type: str) -> str:
        """The type with as many lanes as this value, each of `scalar_type`."""
        return get_vector_type(scalar_type, get_lane_count(self.type))

    def _emit(self, float_code: str, integer_code: str, other: Operand, result: str) -> "Value":
        code = float_code if self.scalar_type in (FLOAT32, FLOAT64) else integer_code
        operand = self.emitter.as_value(other, self.type)
        return self.emitter.emit(result, f"{code} {self}, {operand.name}")

    def _compare(self, float_code: str, integer_code: str, other: Operand) -> "Value":
        codes = f"fcmp {float_code}", f"icmp {integer_code}"
        return self._emit(*codes, other, self.get_type_with(BOOL))

    def __add__(self, other: Operand) -> "Value":
        return self._emit("fadd contract", "add nsw", other, self.type)

    def __sub__(self, other: Operand) -> "Value":
        return self._emit("fsub contract", "sub nsw", other, self.type)

    def __mul__(self, other: Operand) -> "Value":
        return self._emit("fmul contract", "mul nsw", other, self.type)

    def __truediv__(self, other: Operand) -> "Value":
        """Integers must not be negative, and their quotient is rounded down."""
        return self._emit("fdiv", "udiv", other, self.type)

    def __mod__(self, other: Operand) -> "Value":
        return self._emit("frem", "urem", other, self.type)

    def __and__(self, other: Operand) -> "Value":
        return self._emit("and", "and", other, self.type)

    def __or__(self, other: Operand) -> "Value":
        return self._emit("or", "or", other, self.type)

    def __invert__(self) -> "Value":
        return self._emit("xor", "xor", -1, self.type)

    def __abs__(self) -> "Value":
        return self.emitter.call(f"llvm.fabs.{get_type_suffix(self.type)}", self.type, self)

    def __pow__(self, exponent: int) -> "Value":
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __rsub__(self, other: float) -> "Value":
        return self.emitter.as_value(other, self.type) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.emitter.as_value(other, self.type) / self

    __radd__ = __add__
    __rmul__ = __mul__
    __floordiv__ = __truediv__

    # Each comparison is false for NaN.
    def __lt__(self, other: Operand) -> "Value":
        return self._compare("olt", "slt", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare("ogt", "sgt", other)

    def equals(self, other: Operand) -> "Value":
        return self._compare("oeq", "eq", other)

    def cast(self, code: str, type_: str) -> "Value":
        """Applies one of LLVM's conversions, such as `zext` or `bitcast`."""
        return self if type_ == self.type else self.emitter.emit(type_, f"{code} {self} to {type_}")

    def astype(self, scalar_type: str) -> "Value":
        """Converts between float32 and float64."""
        code = "fpext" if scalar_type == FLOAT64 else "fptrunc"
        return self.cast(code, self.get_type_with(scalar_type))


@dataclass(frozen=True)
class Tensor:
    """A strided array in memory, without bounds checks.

    An element is a scalar or a vector, and strides count scalars. Reading an element of float32
    gives float64, and writing one rounds it.
    """

    pointer: Value
    element_type: str
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    is_volatile: bool = False
    """Whether LLVM must keep each access, in the order of emission."""

    @staticmethod
    def from_pointer(pointer: Value, element_type: str, shape: Sequence[Index]) -> "Tensor":
        """A row-major array. An axis of static length 1 broadcasts, so it takes any index."""
        strides = [
            math.prod(shape[axis + 1 :], start=get_lane_count(element_type))
            if isinstance(length, Value) or length > 1
            else 0
            for axis, length in enumerate(shape)
        ]
        return Tensor(pointer, element_type, tuple(shape), tuple(strides))

    @property
    def T(self) -> "Tensor":
        """With the last two axes swapped."""
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def shift(self, *indices: Index) -> "Tensor":
        """The same axes, starting at `indices` along the leading ones."""
        emitter = self.pointer.emitter
        unit = get_scalar_type(self.element_type)
        terms = (index * stride for index, stride in zip(indices, self.strides, strict=False))
        offset = emitter.as_value(sum(terms), INDEX)
        pointer = emitter.emit(POINTER, f"getelementptr {unit}, {self.pointer}, {offset}")
        return replace(self, pointer=pointer)

    def view(self, *indices: Index) -> "Tensor":
        """The remaining axes at `indices` along the leading ones."""
        count = len(indices)
        return replace(self.shift(*indices), shape=self.shape[count:], strides=self.strides[count:])

    def as_vectors(self, lane_count: int) -> "Tensor":
        """Each element becomes the `lane_count` consecutive scalars that start there."""
        scalar_type = get_scalar_type(self.element_type)
        return replace(self, element_type=get_vector_type(scalar_type, lane_count))

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Value:
        element = self.view(*indices) if isinstance(indices, tuple) else self.view(indices)
        value = self.pointer.emitter.load(element.pointer, self.element_type, self.is_volatile)
        return value.astype(FLOAT64) if value.scalar_type == FLOAT32 else value

    def __setitem__(self, indices: Index | tuple[Index, ...], operand: Operand) -> None:
        element = self.view(*indices) if isinstance(indices, tuple) else self.view(indices)
        value = self.pointer.emitter.as_value(operand, self.element_type)
        if get_scalar_type(self.element_type) == FLOAT32:
            value = value.astype(FLOAT32)
        self.pointer.emitter.store(element.pointer, value, self.is_volatile)


def unravel_index(index: Value, shape: Sequence[Index]) -> list[Value]:
    """The row-major coordinates of a flat `index` below the size of `shape`."""
    quotients = [index // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return quotients[:1] + [q % length for q, length in zip(quotients[1:], shape[1:], strict=True)]


class Emitter:
    """Collects the body of one function, and the declarations that it needs."""

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self._allocations: list[str] = []
        self._instructions: list[str] = []
        self._numbers = itertools.count()

    def get_definition(self, signature: str) -> str:
        """The function as text. Its body must have ended in a `ret`."""
        return "\n".join([f"define {signature} {{", *self._allocations, *self._instructions, "}"])

    def append(self, instruction: str) -> None:
        self._instructions.append(instruction)

    def emit(self, type_: str, instruction: str) -> Value:
        """Appends an instruction that has a result of this type."""
        result = Value(self, type_, f"%v{next(self._numbers)}")
        self.append(f"{result.name} = {instruction}")
        return result

    def as_value(self, operand: Operand, type_: str) -> Value:
        """A Python number as a constant of `type_`, in every lane. A `Value` is unchanged."""
        if isinstance(operand, Value):
            return operand
        if operand == 0:
            return Value(self, type_, "zeroinitializer")
        scalar_type = get_scalar_type(type_)
        is_float = scalar_type in (FLOAT32, FLOAT64)
        literal = f"0x{struct.pack('>d', operand).hex()}" if is_float else str(int(operand))
        is_scalar = type_ == scalar_type
        return Value(self, type_, literal if is_scalar else f"splat ({scalar_type} {literal})")

    def call(self, name: str, result_type: str, *arguments: Value) -> Value:
        """Calls an intrinsic or an external function."""
        parameters = ", ".join(argument.type for argument in arguments)
        self.declarations[name] = f"declare {result_type} @{name}({parameters})"
        instruction = f"call {result_type} @{name}({', '.join(map(str, arguments))})"
        if result_type != "void":
            return self.emit(result_type, instruction)
        self.append(instruction)
        return Value(self, result_type, "")

    def load(self, pointer: Value, type_: str, is_volatile: bool = False) -> Value:
        code = "load volatile" if is_volatile else "load"
        return self.emit(type_, f"{code} {type_}, {pointer}, align {get_scalar_size(type_)}")

    def store(self, pointer: Value, value: Value, is_volatile: bool = False) -> None:
        code = "store volatile" if is_volatile else "store"
        self.append(f"{code} {value}, {pointer}, align {get_scalar_size(value.type)}")

    def allocate(self, element_type: str, *shape: int) -> Tensor:
        """Mutable variables. They stay in registers if every index is a Python integer."""
        pointer = Value(self, POINTER, f"%v{next(self._numbers)}")
        self._allocations.append(f"{pointer.name} = alloca [{math.prod(shape)} x {element_type}]")
        return Tensor.from_pointer(pointer, element_type, shape)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """Two Python numbers are indices. Otherwise a number takes the other operand's type."""
        types = [each.type for each in (if_true, if_false) if isinstance(each, Value)] + [INDEX]
        branches = ", ".join(str(self.as_value(each, types[0])) for each in (if_true, if_false))
        return self.emit(types[0], f"select {condition}, {branches}")

    def reduce_any(self, condition: Value) -> Value:
        """Whether `condition` holds in any of the lanes that run together."""
        return ~condition.cast("bitcast", f"i{get_lane_count(condition.type)}").equals(0)

    def mark_unlikely(self, condition: Value) -> Value:
        return self.call("llvm.expect.i1", BOOL, condition, self.as_value(0, BOOL))

    def minimum(self, value: Value, limit: Operand) -> Value:
        return self.select(value > limit, limit, value)

    def maximum(self, value: Value, limit: Operand) -> Value:
        return self.select(value < limit, limit, value)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        name = f"llvm.fmuladd.{get_type_suffix(left.type)}"
        return self.call(name, left.type, left, right, addend)

    def sqrt(self, value: Value) -> Value:
        return self.call(f"llvm.sqrt.{get_type_suffix(value.type)}", value.type, value)

    def compute_root_and_inverse(self, square: Value) -> tuple[Value, Value]:
        """√square and 1/√square within 2 ulp, for a normal float64. A target may override this."""
        root = self.sqrt(square)
        return root, 1 / root

    def compute_inverse(self, value: Value) -> Value:
        """1/value within 2 ulp, where both are normal float64. A target may override this."""
        return 1 / value

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Runs the instructions of the `with` block only if `condition` holds."""
        number = next(self._numbers)
        self.append(f"br {condition}, label %then{number}, label %end{number}\nthen{number}:")
        yield
        self.append(f"br label %end{number}\nend{number}:")

    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """`range(start, stop, step)` at run time, for a positive `step`."""
        counter = self.allocate(INDEX, 1)
        counter[0] = start
        number = next(self._numbers)
        self.append(f"br label %loop{number}\nloop{number}:")
        index = counter[0]
        self.append(f"br {index < stop}, label %body{number}, label %end{number}\nbody{number}:")
        yield index
        counter[0] = index + step
        self.append(f"br label %loop{number}\nend{number}:")


def get_type_suffix(type_: str) -> str:
    """The name of a float type within that of an intrinsic, such as `v4f64`."""
    suffix = type_.replace(FLOAT32, "f32").replace(FLOAT64, "f64")
    return suffix.replace("<", "v").replace(" x ", "").replace(">", "")


def optimize_module(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parses IR into a context of its own, since LLVM's global one is not thread-safe."""
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module
