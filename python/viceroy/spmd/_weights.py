"""Loads a rank's shards from safetensors or a distributed checkpoint, with torch's readers."""

import contextlib
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed import checkpoint

from viceroy.spmd._structure import CannotSplit, name_some


class Weights:
    def __init__(self, path: str | os.PathLike[str], model: nn.Module) -> None:
        """Before `model` is split. Raises unless the files have all of its state, in its shapes."""
        self.path = Path(path).expanduser().absolute()
        stored: dict[str, Any] = {}
        for source in self._sources():
            with _reader([source]) as reader:
                try:
                    stored |= reader.read_metadata().state_dict_metadata
                except Exception as error:
                    raise CannotSplit(f"{source} cannot be read: {error}") from error
        state = model.state_dict(keep_vars=True)
        spell = _spelling(list(state), list(stored))
        # A tied weight is often stored under just one of its names.
        found = {id(each): spell(name) for name, each in state.items() if spell(name) in stored}
        #: For each of the model's names, the one in the files.
        self.keys = {name: found[id(each)] for name, each in state.items() if id(each) in found}
        used = set(map(spell, state))
        #: What the files have beside the model's names, as those of a deeper model do.
        self.unused = [key for key in stored if key.startswith(spell("")) and key not in used]
        faults = []
        if missing := [name for name in state if name not in self.keys]:
            faults.append(f"lacks {name_some(missing)}")
        if misshapen := [
            f"{name} as {list(stored[key].size)}, not {list(state[name].shape)}"
            for name, key in self.keys.items()
            if hasattr(stored[key], "size") and stored[key].size != state[name].shape
        ]:
            faults.append(f"has {name_some(misshapen)}")
        if faults:
            raise CannotSplit(f"{path} is not of this model: it {', and '.join(faults)}")

    def _sources(self) -> list[Path]:
        if (self.path / ".metadata").exists():
            return [self.path]
        files = sorted(self.path.glob("*.safetensors")) if self.path.is_dir() else [self.path]
        if not (files and files[0].suffix == ".safetensors" and files[0].exists()):
            raise FileNotFoundError(
                f"{self.path} is no .safetensors file, folder of such, or distributed checkpoint"
            )
        return files

    def load(self, model: nn.Module) -> None:
        """Each rank reads by itself, and only what it holds."""
        state = {self.keys[name]: each for name, each in model.state_dict().items()}
        with _reader(self._sources()) as reader, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is ")  # It says so of `no_dist`.
            checkpoint.load(state, storage_reader=reader, no_dist=True)


@contextlib.contextmanager
def _reader(sources: list[Path]) -> Iterator[Any]:
    if sources[0].is_dir():
        yield checkpoint.FileSystemReader(sources[0])
        return
    with tempfile.TemporaryDirectory() as folder:  # torch reads all that a folder has.
        for file in sources:
            Path(folder, file.name).symlink_to(file)
        yield checkpoint.HuggingFaceStorageReader(folder)


def _spelling(names: list[str], stored: list[str]) -> Any:
    """Files often have a prefix more, as in "model.", or one less, as in "transformer."."""
    wanted = set(names)
    more = Counter(
        key[: at + 1]
        for key in stored
        for at in (-1, *(at for at, letter in enumerate(key) if letter == "."))
        if key[at + 1 :] in wanted
    )
    less = Counter(
        head + "." for head, _, rest in (name.partition(".") for name in names) if rest in stored
    )
    ways = [(count, prefix, "") for prefix, count in more.items()]
    ways += [(count, "", prefix) for prefix, count in less.items()]
    ways.sort(key=lambda way: (-way[0], bool(way[1] or way[2])))
    if len(ways) > 1 and ways[0][0] == ways[1][0] and ways[0][1]:
        raise CannotSplit(
            f"the checkpoint has two such models, under {ways[0][1]!r} and {ways[1][1]!r}: load "
            "the one that you want with torch.distributed.checkpoint, after parallelize"
        )
    _, added, removed = ways[0] if ways else (0, "", "")
    return lambda name: added + name.removeprefix(removed)
