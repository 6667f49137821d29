"""Answers questions about a stopped thread's frames. `debugger/session/session.hpp` lists them."""

import base64
import builtins
import dataclasses
import itertools
import keyword
import re
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from viceroy import _torch
from viceroy._debugger.inspect import frames, tensors, values
from viceroy._debugger.inspect.frames import Entry
from viceroy._provenance import Origin
from viceroy._runtime.code import sources

type Json = dict[str, Any]
#: A name, its value, and what to put after the parent's expression to reach it.
type Child = tuple[str, Any, str | None]

_MOST_CHILDREN = 1000
_PAGED_ABOVE = 100
_RICH_LIMIT = 4 << 20
_ATOMS = (str, bytes, int, float, complex, type(None), FunctionType)
_RICH_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
}


@dataclasses.dataclass
class _Scope:
    frame: FrameType
    is_local: bool


class Inspector:
    def __init__(self, stack: list[Entry], focus: int, error: BaseException | None) -> None:
        self._stack = stack
        self._focus = focus
        self._error = error
        self._handles: list[tuple[Any, str]] = []

    def answer(self, question: Json) -> Json:
        method = getattr(self, f"_ask_{question.get('op')}", None)
        if method is None:
            raise ValueError(f"there is no question {question.get('op')!r}")
        answer: Json = method(question)
        return answer

    def _frame(self, question: Json) -> FrameType:
        index = question.get("frame")
        if within := question.get("within"):
            for frame, _ in self._stack:
                if [frame.f_code.co_filename, frame.f_code.co_name] == within:
                    return frame
        if index is not None and not 0 <= index < len(self._stack):
            raise IndexError(f"there is no frame {index}: the stack has {len(self._stack)}")
        return self._stack[self._focus if index is None else index][0]

    def _run(self, question: Json) -> Any:
        return frames.run(self._frame(question), question["text"])

    def _handle(self, value: Any, expression: str = "") -> int:
        self._handles.append((value, expression))
        return len(self._handles)

    def _held(self, question: Json) -> tuple[Any, str]:
        if not 0 < question["handle"] <= len(self._handles):
            raise LookupError("that variable belongs to an earlier stop")
        return self._handles[question["handle"] - 1]  # type: ignore[no-any-return]

    def _variable(self, name: str, value: Any, expression: str, limit: int = 0) -> Json:
        """With no `limit`, it is for a row of a list, which shows one line."""
        text = values.summarize(value, limit or 200)
        try:
            length = _length(value)
            opens = not isinstance(value, _ATOMS) and bool(length or any(_attributes(value)))
        except Exception:
            length, opens = 0, False
        return {
            "name": values.clip(name, 200),
            "value": text if limit else " ".join(map(str.strip, text.split("\n"))),
            "type": values.clip(type(value).__name__, 200),
            "handle": self._handle(value, expression) if opens else 0,
            "indexed": length if length > _PAGED_ABOVE else 0,
            "expression": values.clip(expression, len(expression)),
        }

    def _ask_frames(self, _: Json) -> Json:
        return {
            "frames": [
                {
                    **place(frame, line),
                    "label": sources.label(frame.f_code.co_filename),
                    "library": frames.origin(frame.f_code) != Origin.USER,
                }
                for frame, line in self._stack
            ]
        }

    def _ask_scopes(self, question: Json) -> Json:
        frame = self._frame(question)
        scopes = {"Locals": _Scope(frame, True), "Globals": _Scope(frame, False)}
        return {"scopes": [{"name": k, "handle": self._handle(v)} for k, v in scopes.items()]}

    def _ask_variables(self, question: Json) -> Json:
        parent, expression = self._held(question)
        start = max(question.get("start") or 0, 0)
        count = min(question.get("count") or _MOST_CHILDREN, _MOST_CHILDREN)
        kind = question.get("filter")
        length = _length(parent)
        children: Iterable[Child]
        if kind == "indexed":
            children = _items(parent, start)
        elif kind == "named" and length > _PAGED_ABOVE:
            children = itertools.islice(_attributes(parent), start, None)
        else:
            attributes = itertools.islice(_attributes(parent), max(start - length, 0), None)
            children = itertools.chain(_items(parent, start), attributes)
        reachable = bool(expression) or isinstance(parent, _Scope)
        return {
            "variables": [
                self._variable(name, value, expression + path if path and reachable else "")
                for name, value, path in list(itertools.islice(children, count))
            ]
        }

    def _ask_evaluate(self, question: Json) -> Json:
        text = question["text"].strip()
        value = self._run(question)
        try:
            compile(text, "", "eval")
        except SyntaxError:
            if value is None:
                return {**self._variable("", None, ""), "value": "", "type": ""}
            return self._variable("", value, "", 10_000)
        expression = text if re.fullmatch(r"[\w.]+", text) else f"({text})"
        found = self._variable(text, value, expression, 1 << 20 if question.get("full") else 10_000)
        if question.get("elements"):
            found["value"] += values.elements(value)
        return found

    def _ask_set_variable(self, question: Json) -> Json:
        parent, _ = self._held(question)
        name = question["name"]
        frame = parent.frame if isinstance(parent, _Scope) else self._frame(question)
        value = frames.run(frame, f"({question['text']}\n)")
        if isinstance(parent, _Scope) and parent.is_local:
            frames.assign(frame, {name: value})
        elif isinstance(parent, _Scope):
            frame.f_globals[name] = value
        elif name.isidentifier() and any(name == known for known, _, _ in _attributes(parent)):
            setattr(parent, name, value)
        elif isinstance(parent, dict):
            keys = [key for key in parent if values.summarize(key) == name]
            if len(keys) != 1:
                raise KeyError(name)
            parent[keys[0]] = value
        else:
            parent[int(name)] = value
        return self._variable(name, value, "")

    def _ask_complete(self, question: Json) -> Json:
        scope = {**vars(builtins), **frames.namespace(self._frame(question))}
        *path, word = re.split(r"[^\w.]", question["text"])[-1].split(".")
        names: Iterable[str] = [*scope, *keyword.kwlist]
        if path:
            try:
                names = dir(eval(".".join(path), scope))
            except Exception:
                names = []
        found = {name for name in names if name.startswith(word) and (word or name[:1] != "_")}
        length = len(word.encode("utf-16-le")) // 2  # As editors count.
        return {"names": sorted(found)[:_MOST_CHILDREN], "length": length}

    def _ask_exception(self, _: Json) -> Json:
        if self._error is None:
            raise LookupError("it did not stop at an exception")
        name, _colon, text = values.describe_error(self._error).partition(": ")
        lines: list[str] = []
        for is_own, run in itertools.groupby(
            reversed(self._stack[1:]), lambda entry: frames.origin(entry[0].f_code) == Origin.USER
        ):
            some = list(run)
            folded = [f"  [{len(some)} frames in libraries]\n"]
            lines += (
                traceback.StackSummary.extract(some).format() if is_own or not some[1:] else folded
            )
        lines += traceback.StackSummary.extract(self._stack[:1]).format()
        shown = f"Traceback (most recent call last):\n{''.join(lines)}{name}: {text}"
        return {"type": name, "text": text, "traceback": values.clip(shown, 100_000)}

    def _ask_rich(self, question: Json) -> Json:
        value = self._run(question)
        data = {"text/plain": values.summarize(value, 10_000)}
        for mime, method in _RICH_METHODS.items():
            try:
                content = getattr(value, method)()
            except Exception:
                continue
            if isinstance(content, bytes):
                content = base64.b64encode(content).decode()
            if isinstance(content, str) and len(content) <= _RICH_LIMIT:
                data[mime] = values.clip(content, _RICH_LIMIT)
        return {"data": data}

    # The rest serve the Python API, which wants the values themselves.

    def _ask_value(self, question: Json) -> Json:
        return _packed(self._run(question), question["limit"])

    def _ask_compare(self, question: Json) -> Json:
        value = self._run(question)
        return {**_packed(value, question["limit"]), "key": values.fingerprint(value)}

    def _ask_execute(self, question: Json) -> Json:
        self._run(question)
        return {}

    def _ask_locals(self, question: Json) -> Json:
        children = _attributes(_Scope(self._frame(question), True))
        return {"locals": {name: values.summarize(value) for name, value, _ in children}}


def place(frame: FrameType, line: int) -> Json:
    code = frame.f_code
    file = "" if code.co_filename == frames.IDLE else values.clip(code.co_filename, 4096)
    return {"file": file, "line": line, "function": code.co_name}


def _packed(value: object, limit: int) -> Json:
    pickled = values.pack(value, limit)
    return {
        "text": values.summarize(value, 1000),
        "pickle": pickled and base64.b64encode(pickled).decode(),
    }


def _length(value: Any) -> int:
    if tensors.is_array(value):
        array = tensors.readable(value)
        return len(array) if array is not None and array.ndim else 0
    return len(value) if isinstance(value, dict | list | tuple | set | frozenset | deque) else 0


def _items(value: Any, start: int) -> Iterator[Child]:
    length = _length(value)
    if isinstance(value, dict):
        for key, item in itertools.islice(value.items(), start, None):
            name = values.summarize(key)
            yield (
                name,
                item,
                f"[{name}]" if isinstance(key, int | str) and len(name) < 150 else None,
            )
    elif isinstance(value, set | frozenset):
        for index, item in itertools.islice(enumerate(value), start, None):
            yield str(index), item, None
    elif length and tensors.is_array(value):
        array = tensors.readable(value)
        for index in range(start, length):
            row = array[index]
            row = row.item() if getattr(row, "ndim", None) == 0 else row
            yield str(index), row, None if hasattr(value, "placements") else f"[{index}]"
    else:
        for index in range(start, length):
            yield str(index), value[index], f"[{index}]"


def _attributes(value: Any) -> Iterator[Child]:
    """What it stores. Properties are left alone, since they can do anything."""
    if isinstance(value, _Scope):
        frame = value.frame
        scope = frame.f_locals if value.is_local else frame.f_globals
        is_module = scope is frame.f_globals
        for name, item in list(scope.items()):
            hidden = str(name).startswith("_") or isinstance(item, ModuleType)
            if not (is_module and (hidden or name in ("In", "Out", "exit", "quit", "get_ipython"))):
                yield str(name), item, str(name)
        return
    if tensors.is_tensor(value):
        names = [
            "shape",
            "dtype",
            "device",
            "requires_grad",
            "grad" if value.is_leaf else "grad_fn",
        ]
        yield from ((name, getattr(value, name), f".{name}") for name in names)
        return
    stored = values.stored(value)
    if tensors.is_module(value):
        keys = _torch.module.parts
        own = {name: part for key in keys for name, part in getattr(value, key, {}).items()}
        stored = own | {name: item for name, item in stored.items() if not name.startswith("_")}
    for name, item in stored.items():
        if not str(name).startswith("__"):
            yield str(name), item, f".{name}" if str(name).isidentifier() else None
