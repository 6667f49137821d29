"""What results share to be shown: as text, as HTML without JavaScript, and as JSON."""

import abc
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from viceroy._native.shape import describe_ranks, format_ranks
from viceroy._secrets import Secrets
from viceroy._views import states

if TYPE_CHECKING:
    import jinja2

__all__ = ["Report", "count", "format_bytes", "format_seconds", "name_ranks", "render"]


def count(number: int, noun: str) -> str:
    """Such as 1 rank or 2,048 ranks."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 2" or "ranks 0,1,3-7", cut short where scattered ranks would fill lines."""
    text = describe_ranks(ranks)
    if len(text) > 60:
        text = text[: text.rindex(",", 0, 40)] + ",…"
    return f"{text} ({len(ranks):,})" if len(ranks) > 8 and "," in text else text


def name_in(mesh: str, ranks: Sequence[int]) -> str:
    """Such as "trainers rank 2". The mesh of a torchrun script, "ranks", goes unnamed."""
    return name_ranks(ranks) if mesh == "ranks" else f"{mesh} {name_ranks(ranks)}"


def _runs(ranks: Sequence[int], span: int, parts: int = 200) -> list[tuple[float, float]]:
    """Where sorted `ranks` lie among `span`: the left edge and the width of each run, in percent.
    Runs closer than a part are joined, which bounds their number."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank - runs[-1][1] <= span // parts:
            runs[-1][1] = rank + 1
        else:
            runs.append([rank, rank + 1])
    return [(round(100 * a / span, 2), round(100 * (b - a) / span, 2)) for a, b in runs]


def format_bytes(size: float) -> str:
    """Such as 512 B or 1.5 GiB."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_seconds(seconds: float) -> str:
    """Such as 12 ms, 3.4 s, 5 min 2 s or 2 h 5 min."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # Procs import this module, and never render.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("viceroy"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(colours=states.COLOURS)
    environment.filters.update(
        tone=states.tone_of,
        ranks=format_ranks,
        describe_ranks=describe_ranks,
        name_ranks=name_ranks,
        runs=_runs,
        bytes=format_bytes,
        seconds=format_seconds,
    )
    return environment


def render(template: str, **data: Any) -> str:
    """Fills a template of `frontend/notebook`, escaping every value. A view extends "view.html",
    which brings the shared style."""
    return _environment().get_template(template).render(data)


def _without_secrets[T](show: Callable[[Any], T]) -> Callable[[Any], T]:
    @functools.wraps(show)
    def shown(report: Any) -> T:
        form, secrets = show(report), Secrets.of_this_process()
        is_text = show.__name__ == "__str__"
        secrets.learn_text(form if is_text else inspect.unwrap(type(report).__str__)(report))  # type: ignore[arg-type]
        if show.__name__ == "to_json":
            secrets.learn_object(form)
        return secrets.scrub_object(form) if secrets.found else form

    return shown


class Report(abc.ABC):
    """A result that reads well in a terminal and in a notebook. As a dataclass, it needs
    `repr=False` to keep that. Each form of it is shown with asterisks for secrets."""

    #: Rendered with this object as `report`. Without one, notebooks show the text.
    _template: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        for name in vars(cls).keys() & {"__str__", "to_json", "_repr_html_"}:
            setattr(cls, name, _without_secrets(vars(cls)[name]))

    @abc.abstractmethod
    def __str__(self) -> str: ...

    @abc.abstractmethod
    def to_json(self) -> Any:
        """The report as plain dicts, lists, strings and numbers, ready for `json.dump`."""

    def __repr__(self) -> str:
        return str(self)

    @_without_secrets
    def _repr_html_(self) -> str | None:
        return render(self._template, report=self) if self._template else None
