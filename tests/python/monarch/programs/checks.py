"""Prints what a function returns or raises, in a form that two runtimes can be compared by."""

import ast
import functools
import sys

sys.tracebacklimit = 0


@functools.cache
def _lambdas(filename):
    with open(filename) as file:
        nodes = [node for node in ast.walk(ast.parse(file.read())) if isinstance(node, ast.Lambda)]
    return {node.lineno: ast.unparse(node.body) for node in reversed(nodes)}


def _described(error):
    """By the nearest class that a program could name in an `except`."""
    kinds = (kind for kind in type(error).__mro__ if not kind.__name__.startswith("_"))
    return f"raises {next(kinds).__name__}"


def outcome(function, *args):
    """What the call returns, or the name of what it raises."""
    try:
        return function(*args)
    except BaseException as error:
        return _described(error)


async def outcome_of(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return _described(error)


def raised(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def check(function):
    """A lambda is named by its source. As a decorator, it runs the function at once."""
    code = function.__code__
    name = code.co_name
    if name == "<lambda>":
        name = _lambdas(code.co_filename)[code.co_firstlineno]
    report(name, outcome(function))


def report(name, value):
    print(f"check {name}  =>  {value!r}", flush=True)
