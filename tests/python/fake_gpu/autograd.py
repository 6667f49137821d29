"""The backward pass of tensors on a device runs on a thread of autograd's, while its caller waits.

That thread has no frame of the program's, and none of the caller's Python thread-locals. Python's
`threading` did not start it, and does not know it.
"""

import _thread
import contextlib
import ctypes
import functools
import os
import queue

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _python_dispatch as dispatch

from fake_gpu import memory, streams

__name__, __package__ = memory.__name__, "torch"  # Its frames stand for native code of torch.

_PR_SET_NAME = 15


@functools.cache
def _requests():
    _thread.start_new_thread(_serve, (requests := queue.SimpleQueue(),))
    return requests


def _serve(requests):
    ctypes.CDLL(None).prctl(_PR_SET_NAME, b"pt_autograd_0")
    while True:
        requests.get()()


class _Engine:
    def __init__(self, native):
        self._native = native

    def __getattr__(self, name):
        return getattr(self._native, name)

    def run_backward(self, roots, *args, **kwargs):
        found = [memory.memory_of(each) for each in memory.tensors_in(roots)]
        if not any(found) or torch._C._current_graph_task_id() != -1:
            return self._native.run_backward(roots, *args, **kwargs)
        # What the engine takes along, in at::ThreadLocalState and its stream guards.
        function_modes = _get_current_function_mode_stack()
        dispatch_modes = dispatch._get_current_dispatch_mode_stack()
        current = streams.current_stream(next(filter(None, found)).device)
        holds, outcome = streams.thread.holds, queue.SimpleQueue()

        def run():
            streams.thread.holds = holds
            try:
                with contextlib.ExitStack() as stack:
                    stack.enter_context(streams.using(current))
                    for mode in function_modes:
                        _push_mode(mode)
                        stack.callback(_pop_mode)
                    for mode in dispatch_modes:
                        dispatch._push_mode(mode)
                        stack.callback(dispatch._pop_mode)
                    result = self._native.run_backward(roots, *args, **kwargs)
            except BaseException as error:
                outcome.put((None, error))
            else:
                outcome.put((result, None))

        _requests().put(run)
        result, error = outcome.get()
        if error is not None:
            raise error
        return result


def install():
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)
    os.register_at_fork(after_in_child=_requests.cache_clear)
