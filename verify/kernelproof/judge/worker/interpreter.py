"""Switches Triton to its interpreter, with the GPU's arithmetic and without the work that changes nothing."""

import dataclasses
import functools
import importlib.util
import os
import threading
from typing import Any

_launched = threading.Event()


def has_launched() -> bool:
    """Whether this process has run a kernel in the interpreter, whose time says nothing of the kernel's."""
    return _launched.is_set()


def _skip_repeated_work(interpreter: Any) -> None:
    """Over half of the interpreter's time goes on work that changes nothing."""
    builder, plain_launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    # It works out whether each integer operation overflows, and then drops the answer.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It builds its table of types at every lookup, and patches the language again at every call of a device function.
    plain_type, types = interpreter._get_np_dtype, dict[str, Any]()
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)

    def numpy_type(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in types:
            types[name] = plain_type(dtype)
        return types[name]

    def launch(*arguments: Any, **options: Any) -> Any:
        interpreter._patch_lang.cache_clear()  # the last launch has undone its patches
        _launched.set()
        return plain_launch(*arguments, **options)

    interpreter._get_np_dtype, interpreter.GridExecutor.__call__ = numpy_type, launch


def _remember_block_types(block_type: Any) -> None:
    """Every operation builds a few of these anew, which takes a fifth of the time."""
    plain_init, known = block_type.__init__, dict[Any, dict[str, Any]]()

    def init(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *(getattr(size, "value", size) for size in shape))) in known:
            vars(self).update(known[key])
        else:
            plain_init(self, element_ty, shape)
            known[key] = dict(vars(self))

    block_type.__init__ = init


@functools.cache  # the patches must not wrap one another
def enable() -> None:
    """Call this before any kernel is defined."""
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton") is None:
        return
    import triton.language as tl
    from triton.runtime import interpreter

    from kernelproof.judge.worker.gpu_arithmetic import repair_arithmetic

    plain_patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, scope: Any) -> None:
        plain_patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # as NumPy 2.4 requires

    interpreter._patch_lang_tensor = patch_tensor
    repair_arithmetic()
    _skip_repeated_work(interpreter)
    _remember_block_types(tl.block_type)
