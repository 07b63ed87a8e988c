"""The part of XLA's `xla/ffi/api/c_api.h` that a handler uses, under the header's own names."""

import ctypes
from ctypes import c_int32, c_int64, c_size_t, c_void_p

from ..emitter import INDEX, POINTER, Operand, Tensor, Value

API_VERSION = 0, 4
"""The oldest version with these layouts. XLA refuses a handler whose version is too old."""

METADATA_EXTENSION = 1

_LLVM_TYPES = {c_int32: "i32", c_int64: INDEX, c_size_t: INDEX, c_void_p: POINTER}
_HEADER = {"struct_size": c_size_t, "extension_start": c_void_p}


def define_struct(name: str, **fields: type) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _define(name: str, **fields: type) -> type[ctypes.Structure]:
    return define_struct(f"XLA_FFI_{name}", **_HEADER, **fields)


Version = _define("Api_Version", major_version=c_int32, minor_version=c_int32)
Extension = define_struct(
    "XLA_FFI_InternalExtension", struct_size=c_size_t, type=c_int32, next=c_void_p
)
MetadataExtension = define_struct(
    "XLA_FFI_Metadata_Extension", extension_base=Extension, metadata=c_void_p
)
Metadata = define_struct(
    "XLA_FFI_Metadata", struct_size=c_size_t, api_version=Version, traits=c_int32
)
Buffer = _define("Buffer", dtype=c_int32, data=c_void_p)
Args = _define("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _define("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
Attrs = _define("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)
CallFrame = _define(
    "CallFrame",
    api=c_void_p,
    ctx=c_void_p,
    stage=c_int32,
    args=Args,
    rets=Rets,
    attrs=Attrs,
    future=c_void_p,
)

_FUNCTIONS = [
    "Error_Create",
    "Error_GetDetails",
    "Error_Destroy",
    "Handler_Register",
    "Stream_Get",
    "Type_Register",
    "InvokeContext_Get",
    "State_Set",
    "State_Get",
    "DeviceMemory_Allocate",
    "DeviceMemory_Free",
    "ThreadPool_Schedule",
    "ThreadPool_NumThreads",
    "Future_Create",
    "Future_SetAvailable",
]
Api = _define(
    "Api",
    api_version=Version,
    internal_api=c_void_p,
    **{f"XLA_FFI_{name}": c_void_p for name in _FUNCTIONS},
)

ARGUMENTS = {
    name: _define(f"{name}_Args", **dict.fromkeys(fields, c_void_p))
    for name, fields in {
        "Error_Destroy": ["error"],
        "Future_Create": ["future"],
        "Future_SetAvailable": ["future"],
        "ThreadPool_NumThreads": ["ctx", "num_threads"],
        "ThreadPool_Schedule": ["ctx", "task", "data"],
    }.items()
}


class Record:
    """A struct in memory, whose fields emitted code reads and writes by name."""

    def __init__(self, layout: type[ctypes.Structure], pointer: Value):
        self.layout = layout
        self.pointer = pointer

    def get_address(self, name: str) -> Value:
        return Tensor(self.pointer, "i8", (), (1,)).shift(getattr(self.layout, name).offset).pointer

    def get_member(self, name: str) -> "Record":
        """A field that is itself a struct."""
        return Record(self._get_field_type(name), self.get_address(name))

    def _get_field_type(self, name: str) -> type:
        return next(field[1] for field in self.layout._fields_ if field[0] == name)

    def __getitem__(self, name: str) -> Value:
        type_ = _LLVM_TYPES[self._get_field_type(name)]
        return self.pointer.emitter.load(self.get_address(name), type_)

    def __setitem__(self, name: str, operand: Operand) -> None:
        emitter = self.pointer.emitter
        value = emitter.as_value(operand, _LLVM_TYPES[self._get_field_type(name)])
        emitter.store(self.get_address(name), value)


def call_api(api: Value, name: str, **fields: Value) -> tuple[Value, Record]:
    """Calls `XLA_FFI_<name>`. Returns the error, which is null on success, and the arguments."""
    emitter = api.emitter
    layout = ARGUMENTS[name]
    arguments = Record(layout, emitter.allocate(POINTER, len(layout._fields_)).pointer)
    for field, operand in {"struct_size": ctypes.sizeof(layout), "extension_start": 0}.items():
        arguments[field] = operand
    for field, value in fields.items():
        arguments[field] = value
    call = f"{Record(Api, api)[f'XLA_FFI_{name}'].name}({arguments.pointer})"
    if name == "Error_Destroy":
        emitter.append(f"call void {call}")
        return emitter.as_value(0, POINTER), arguments
    return emitter.emit(POINTER, f"call ptr {call}"), arguments
