"""The code that a replay runs: the sources in the trace, or edited ones in their place."""

import ast
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import tokenize
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

import cloudpickle.cloudpickle

from viceroy._runtime import sources
from viceroy.replay._format.tape import Source

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class PathMap:
    """The user's OLD=NEW pairs. OLD is a recorded file, a folder above one, or a cell's label."""

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self._pairs = sorted(pairs.items(), key=lambda pair: -len(pair[0]))
        self.unused = set(pairs)

    def locate(self, path: str, label: str = "") -> str | None:
        for old, new in self._pairs:
            if old in (path, label) or path.endswith(f"/{old}"):
                found = new
            elif path.startswith(old.rstrip("/") + "/"):
                found = os.path.join(new, os.path.relpath(path, old))
            else:
                continue
            if os.path.exists(found):
                self.unused.discard(old)
                return found
        return None


def _parse(source: Source) -> ast.Module:
    text = source.text
    if not source.module and any(line.lstrip()[:1] in ("%", "!") for line in text.splitlines()):
        from IPython.core.inputtransformer2 import TransformerManager

        text = TransformerManager().transform_cell("#\n" + text).removeprefix("#\n")
    return ast.parse(text, source.filename)


def _compile(body: list[ast.stmt], filename: str) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: CodeType = compile(ast.Module(body, []), filename, "exec", flags, dont_inherit=True)
    return sources.as_if_cached(code)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (*_DEFINITIONS, ast.ClassDef)):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign):
        return {target.id for target in statement.targets if isinstance(target, ast.Name)}
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
        return {statement.target.id}
    return set()


def _outline(statement: ast.stmt) -> str:
    """A statement, less the bodies of its functions, which are swapped and not run again."""
    if isinstance(statement, _DEFINITIONS):
        parts = [statement.args, *statement.decorator_list]
        return f"{statement.name} {[ast.dump(part) for part in parts]}"
    return statement.name if isinstance(statement, ast.ClassDef) else ast.dump(statement)


class Edit:
    """A source and what replaces it. Code that came by value, from a cell or a script, is never run
    from the top, so the edit is carried over to it piece by piece."""

    def __init__(self, old: Source, new: Source) -> None:
        self.new = new
        self._before, self._after = _parse(old).body, _parse(new).body
        self._old_code = list(_nested(_compile(self._before, old.filename)))
        self._new_code = list(_nested(_compile(self._after, new.filename)))

    def counterpart(self, code: CodeType) -> CodeType:
        def namesakes(all_code: list[CodeType]) -> list[CodeType]:
            return [each for each in all_code if each.co_qualname == code.co_qualname]

        lines = [each.co_firstlineno for each in namesakes(self._old_code)]
        index = lines.index(code.co_firstlineno) if code.co_firstlineno in lines else 0
        found = namesakes(self._new_code)[index : index + 1]
        if found and found[0].co_freevars != code.co_freevars:
            raise ValueError(
                f"the edit changes which outer variables {code.co_qualname} uses, as a new call to "
                "super() does. A replay cannot carry that over to code from a cell or a script"
            )
        return found[0] if found else code

    def changes(self) -> Iterator[tuple[str | None, ast.stmt]]:
        """New and changed definitions, each with the class that it is in."""
        classes = {each.name: each.body for each in self._before if isinstance(each, ast.ClassDef)}
        scopes: list[tuple[str | None, list[ast.stmt], list[ast.stmt]]] = [
            (None, self._before, self._after)
        ]
        scopes += [
            (each.name, classes[each.name], each.body)
            for each in self._after
            if isinstance(each, ast.ClassDef) and each.name in classes
        ]
        for owner, before, after in scopes:
            known = set(map(_outline, before))
            yield from (
                (owner, each) for each in after if _bound_by(each) and _outline(each) not in known
            )

    def new_names(self) -> set[str]:
        """Those that only the edited code mentions."""
        old, new = (
            {name for code in each for name in code.co_names}
            for each in (self._old_code, self._new_code)
        )
        return new - old


class Program(importlib.abc.MetaPathFinder, importlib.abc.InspectLoader):
    def __init__(self, recorded: list[Source], paths: PathMap) -> None:
        self._sources: dict[str, Source] = {}  # By recorded filename.
        self._edits: dict[str, Edit] = {}
        #: The labels of the sources whose text differs from what ran.
        self.edited: list[str] = []
        for source in recorded:
            self._sources[source.filename] = source
            if (path := paths.locate(source.filename, source.label)) and os.path.isfile(path):
                with tokenize.open(path) as file:
                    new = Source(path, source.module, path, file.read())
                self._sources[source.filename] = new
                self._edits[source.filename] = Edit(source, new)
                if new.text.rstrip() != source.text.rstrip():
                    self.edited.append(source.label)
        self._modules = {each.module: each for each in self._sources.values() if each.module}
        self._unsettled: dict[tuple[int, int], tuple[dict[str, Any], Edit]] = {}
        self._classes: dict[str, type] = {}

    def source(self, filename: str) -> Source | None:
        """By the name that the replay's frames give it."""
        return next((each for each in self._sources.values() if each.filename == filename), None)

    def sources(self) -> list[Source]:
        return list(self._sources.values())

    def scripts(self) -> dict[str, str]:
        """The text of each source that is no module, by the name that it had."""
        return {name: each.text for name, each in self._sources.items() if not each.module}

    def module_names(self) -> list[str]:
        return list(self._modules)

    def edited_names(self) -> set[str]:
        changes = [each for edit in self._edits.values() for _, each in edit.changes()]
        return {name for statement in changes for name in _bound_by(statement)}

    def install(self) -> None:
        for source in self._sources.values():
            sources.register(source.filename, source.text, source.label)
        sys.meta_path.insert(0, self)
        if self._edits:
            self._swap_code_as_it_is_unpickled()

    def forget_modules(self) -> None:
        """So that the next run imports them afresh."""
        for name in self._modules:
            sys.modules.pop(name, None)

    # The import system

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        if source := self._modules.get(name):
            return importlib.util.spec_from_file_location(name, source.filename, loader=self)
        if any(module.startswith(f"{name}.") for module in self._modules):
            found = importlib.machinery.PathFinder.find_spec(name, path)
            return found or importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None

    def is_package(self, name: str) -> bool:
        return os.path.basename(self._modules[name].filename) == "__init__.py"

    def get_source(self, name: str) -> str:
        return self._modules[name].text

    def get_code(self, name: str) -> CodeType:
        source = self._modules[name]
        code = compile(source.text, source.filename, "exec", dont_inherit=True)
        return sources.as_if_cached(code)

    # Code that comes by value

    def _swap_code_as_it_is_unpickled(self) -> None:
        module = cloudpickle.cloudpickle
        make_function, make_class = module._make_function, module._make_skeleton_class

        def function(code: CodeType, namespace: dict[str, Any], *rest: Any) -> Any:
            if edit := self._edits.get(code.co_filename):
                code = edit.counterpart(code)
                self._unsettled[id(namespace), id(edit)] = (namespace, edit)
            return make_function(code, namespace, *rest)

        def skeleton(*args: Any) -> Any:
            made = make_class(*args)
            self._classes[made.__name__] = made
            return made

        module._make_function, module._make_skeleton_class = function, skeleton

    def settle(self) -> None:
        """After a message is unpickled: runs what the edits add around the functions in it."""
        while self._unsettled:
            namespace, edit = self._unsettled.popitem()[1]
            wanted = edit.new_names()
            for owner, statement in edit.changes():
                if owner in self._classes:
                    members: dict[str, Any] = {}
                    self._run(statement, edit.new, namespace, members)
                    for name, member in members.items():
                        setattr(self._classes[owner], name, member)
                # The rest of a script or a cell is the controller's work, such as spawning.
                elif owner is None and _bound_by(statement) & (namespace.keys() | wanted):
                    self._run(statement, edit.new, namespace, namespace)
            self._provide(wanted, namespace)

    def _run(self, statement: ast.stmt, source: Source, namespace: Any, into: Any) -> None:
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        self._provide(names - _bound_by(statement), namespace)
        exec(_compile([statement], source.filename), namespace, into)

    def _provide(self, names: set[str], namespace: dict[str, Any]) -> None:
        """Only the globals that the old code used came with it. Others are defined here, where that
        takes no more than an import, a definition or a constant."""
        for source in [each for each in self._sources.values() if not each.module]:
            for statement in _parse(source).body:
                missing = _bound_by(statement) & names - namespace.keys()
                calls = isinstance(statement, ast.Assign | ast.AnnAssign) and any(
                    isinstance(node, ast.Call) for node in ast.walk(statement)
                )
                if missing and not calls:
                    namespace |= dict.fromkeys(missing)  # Ends a cycle of definitions.
                    self._run(statement, source, namespace, namespace)
