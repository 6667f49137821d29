"""Dynamo, which `torch.compile` traces Python with."""

import ctypes
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from viceroy._features import CAPTURE, COLLECTIVES, COMPILED_BREAKPOINTS, PARALLELIZE, REPLAY
from viceroy._torch.names import Field, Name, version

_NATIVE = "torch._C._dynamo.eval_frame:"
_FRAMES = "torch._dynamo.eval_frame:"
_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslator"
_SKIPPERS = (COLLECTIVES, COMPILED_BREAKPOINTS, PARALLELIZE, CAPTURE)
_SKIP, _SKIP_WITH_CALLEES = 1, 2  # What torch 2.6 keeps in a code object's slot.


class _Dynamo:
    #: The module to wait for, or to preload.
    module = "torch._dynamo"

    skip_code = Name(_NATIVE + "skip_code", *_SKIPPERS, before=(2, 7))
    Action = Name(_NATIVE + "_FrameAction", *_SKIPPERS, since=(2, 7))
    Strategy = Name(_NATIVE + "_FrameExecStrategy", *_SKIPPERS, since=(2, 7))
    set_strategy = Name(_NATIVE + "set_code_exec_strategy", *_SKIPPERS, since=(2, 7))
    #: Like `torch.compiler.disable`, but it imports Dynamo only at the first call.
    disable = Name("torch:_disable_dynamo", REPLAY, CAPTURE)

    Stance = Name(_FRAMES + "DynamoStance", COMPILED_BREAKPOINTS)
    set_stance = Name(_FRAMES + "_set_stance", COMPILED_BREAKPOINTS)
    reset_code = Name(_FRAMES + "reset_code", COMPILED_BREAKPOINTS)
    on_bytecode = Name("torch._dynamo.convert_frame:register_bytecode_hook", COMPILED_BREAKPOINTS)
    #: Dynamo makes one for the function that it compiles, and one for each that it inlines.
    OutermostTranslator = Name(_TRANSLATOR, COMPILED_BREAKPOINTS)
    translated_code = Field(_TRANSLATOR + "Base.f_code", COMPILED_BREAKPOINTS)
    settings = Name("torch._dynamo:config", PARALLELIZE)
    untraced_classes = Field(
        "torch._dynamo:config.nontraceable_tensor_subclasses", PARALLELIZE, since=(2, 8)
    )


dynamo = _Dynamo()


def never_compiled[F: Callable[..., Any]](function: F) -> F:
    """Keeps torch.compile from tracing a hook, and what it calls, where a compiled function breaks
    its graph. `torch.compiler.disable` would do, but it takes seconds to import."""
    if version() >= (2, 7):
        skip = dynamo.Action.SKIP
        dynamo.set_strategy(function.__code__, dynamo.Strategy(skip, skip))
    else:
        _skip_with_callees(function.__code__)
    return function


def _skip_with_callees(code: CodeType) -> None:
    """torch 2.6 has such a mark, but lets Python set only the one that leaves out the callees."""
    dynamo.skip_code(code)
    held, value = ctypes.py_object(code), ctypes.c_void_p()
    for slot in map(ctypes.c_ssize_t, range(255)):
        ctypes.pythonapi.PyUnstable_Code_GetExtra(held, slot, ctypes.byref(value))
        if value.value == _SKIP:
            mark = ctypes.c_void_p(_SKIP_WITH_CALLEES)
            ctypes.pythonapi.PyUnstable_Code_SetExtra(held, slot, mark)
            return


def compiles_backward() -> bool:
    """Whether compiled autograd is in use. It compiles again for each new hook on a tensor."""
    dynamo_ = sys.modules.get(dynamo.module)
    is_on = getattr(getattr(dynamo_, "config", None), "compiled_autograd", False)
    engine = sys.modules.get(f"{dynamo.module}.compiled_autograd")
    return bool(is_on or getattr(engine, "compiled_autograd_enabled", False))


def never_trace_tensors_of(subclass: type) -> None:
    """In the current context."""
    if version() >= (2, 8):  # Before that it traced only the subclasses that it was told to.
        dynamo.untraced_classes(dynamo.settings).add(subclass)
