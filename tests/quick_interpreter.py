"""Importing this spares Triton's interpreter work that it repeats. No result changes."""

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

# Otherwise it works out each integer operation's overflow, and then ignores the answer.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

patched_modules, block_types, tensor_fields, numpy_types = set(), {}, {}, {}
build_block_type, build_tensor = tl.block_type.__init__, tl.tensor.__init__
broadcast, find_numpy_type = TritonSemantic.broadcast_impl_value, interpreter._get_np_dtype


def call_device_function(function, *arguments, **keywords):
    """The interpreter's own patches the whole language anew for each call."""
    if function.fn.__module__ not in patched_modules:
        patched_modules.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **keywords)


def share_block_type(block, element, shape):
    key = element.name, *[getattr(size, "value", size) for size in shape]
    if key not in block_types:
        build_block_type(block, element, shape)
        block_types[key] = vars(block)
    block.__dict__ = block_types[key]


def share_shape(tensor, handle, type):
    if type.name not in tensor_fields:
        build_tensor(tensor, handle, type)
        tensor_fields[type.name] = tensor.shape, tensor.numel
    tensor.shape, tensor.numel = tensor_fields[type.name]
    tensor.handle, tensor.type, tensor.dtype = handle, type, type.scalar


def broadcast_unless_alike(semantic, left, right):
    return (left, right) if left.shape is right.shape else broadcast(semantic, left, right)


def numpy_type(dtype):
    if dtype.name not in numpy_types:
        numpy_types[dtype.name] = find_numpy_type(dtype)
    return numpy_types[dtype.name]


interpreter.InterpretedFunction.__call__ = call_device_function
interpreter._get_np_dtype = numpy_type
tl.block_type.__init__ = share_block_type
tl.tensor.__init__ = share_shape
TritonSemantic.broadcast_impl_value = broadcast_unless_alike
