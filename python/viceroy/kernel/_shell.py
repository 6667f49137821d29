"""IPython's shell, with its displays, errors and payloads sent to the client."""

import asyncio
import contextlib
import os
import re
import sys
from typing import Any

from IPython.core import page, payloadpage
from IPython.core.application import BaseIPythonApplication
from IPython.core.autocall import ZMQExitAutocall
from IPython.core.compilerop import CachingCompiler
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.shellapp import InteractiveShellApp
from xeus_python_shell.display import XDisplayHook

from viceroy import magics
from viceroy._runtime.code import sources
from viceroy.kernel import _cells, _errors, _interrupts, _requests
from viceroy.kernel._stale_breakpoints import StaleBreakpoints

#: Commands that would wait for ever at their prompt.
_PROMPTING = re.compile(r"\s*viceroy\s+(?:(replay)\s(?:.*\s)?--pdb|attach|debug)(?!.*(<|--help))")


class _Compiler(CachingCompiler):  # type: ignore[misc]
    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        name = _cells.filename(raw_code)
        sources.register(name, transformed_code, f"Cell In[{number}]")
        return name


class _Displays(DisplayPublisher):  # type: ignore[misc]
    def publish(
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        source: object = None,
        *,
        transient: dict[str, Any] | None = None,
        update: bool = False,
        **ignored: object,
    ) -> None:
        self._validate_data(data, metadata)
        content = {"data": data, "metadata": metadata or {}, "transient": transient or {}}
        self.shell.kernel.client.publish(
            "update_display_data" if update else "display_data", content
        )

    def clear_output(self, wait: bool = False) -> None:
        self.shell.kernel.client.publish("clear_output", {"wait": wait})


# Libraries tell a notebook from a terminal by this class's name.
class ZMQInteractiveShell(InteractiveShell):  # type: ignore[misc]
    kernel: Any = None
    """Set once the profile's startup files have run."""
    shown_error: dict[str, Any] | None = None
    keepkernel_on_exit = False

    def init_instance_attrs(self) -> None:
        super().init_instance_attrs()
        self.exiter = ZMQExitAutocall(self)

    def init_user_ns(self) -> None:
        """IPython's `open` would be pickled with every actor that opens a file, and make its ranks
        import IPython."""
        super().init_user_ns()
        self.user_ns.pop("open", None)

    def init_history(self) -> None:
        """An interrupt in these could leave a lock held, and every later cell waiting for it."""
        super().init_history()
        history = self.history_manager
        history.store_inputs = _interrupts.deferred()(history.store_inputs)
        history.store_output = _interrupts.deferred()(history.store_output)

    def init_hooks(self) -> None:
        super().init_hooks()
        self.set_hook("show_in_pager", page.as_hook(payloadpage.page), 99)

    def enable_gui(self, gui: str | None = None) -> None:
        if gui not in (None, "inline", "asyncio", "nbagg", "webagg", "ipympl", "widget"):
            raise UsageError(f"this kernel cannot run the event loop of {gui}")

    def var_expand(self, cmd: str, depth: int = 0, **options: Any) -> str:
        """Every `!command` passes through here. `depth` counts frames up to the user's."""
        if found := _PROMPTING.match(cmd):
            raise UsageError(
                f"a command that ! runs gets no input here, so use %{found[1] or 'attach'} instead"
            )
        return str(super().var_expand(cmd, depth + 1, **options))

    def get_parent(self) -> dict[str, Any]:
        return _requests.current().message

    def transform_cell(self, raw_cell: str) -> str:
        return _cells.aligned(raw_cell, super().transform_cell(raw_cell))

    def set_next_input(self, text: str, replace: bool = False) -> None:
        self.payload_manager.write_payload(
            {"source": "set_next_input", "text": text, "replace": replace}
        )

    def ask_exit(self) -> None:
        self.exit_now = not self.keepkernel_on_exit
        self.payload_manager.write_payload(
            {"source": "ask_exit", "keepkernel": self.keepkernel_on_exit}
        )

    def _tee(self, channel: str) -> contextlib.AbstractContextManager[None]:
        """IPython would keep all that every cell prints in memory."""
        return contextlib.nullcontext()

    def _format_exception_for_storage(self, error: BaseException, *_: object) -> dict[str, Any]:
        return self.shown_error or _errors.content(error, [])

    def _get_exc_info(self, exc_tuple: Any = None) -> Any:
        error_type, error, traceback = super()._get_exc_info(exc_tuple)
        if error_type is asyncio.CancelledError and self.kernel.loop.cancelled_by_interrupt:
            error_type, error = KeyboardInterrupt, KeyboardInterrupt()
        if self.InteractiveTB.mode != "Verbose":
            traceback = _errors.without_own_frames(traceback)
            _errors.hide_own_frames_in_causes(error)
        return super()._get_exc_info((error_type, error, traceback))

    def _showtraceback(self, etype: type, evalue: BaseException, stb: list[str]) -> None:
        if _errors.is_remote(evalue) and self.InteractiveTB.mode != "Verbose":
            stb = _errors.describe_remote(evalue)
        if self.kernel is None:  # In a startup file.
            print(self.InteractiveTB.stb2text(stb), file=sys.stderr)
            return
        self.shown_error = _errors.content(evalue, stb)
        self.kernel.client.publish("error", self.shown_error)
        if _errors.is_remote(evalue) and (
            shown := _errors.buttons(evalue, self.execution_count - 1)
        ):
            self.kernel.client.publish("display_data", shown)


class IPKernelApp(BaseIPythonApplication, InteractiveShellApp):  # type: ignore[misc]
    """Reads the user's IPython profile: the files and the section that ipykernel reads."""

    name = "ipython-kernel"

    def make_shell(self, options: list[str]) -> ZMQInteractiveShell:
        self.initialize(options)
        # The notebook's folder comes after the standard library, which its files must not hide.
        packages = (place for place, folder in enumerate(sys.path) if folder.endswith("-packages"))
        sys.path.insert(next(packages, len(sys.path)), "")
        # Where tqdm and others look, to learn that they may draw widgets.
        sys.modules.setdefault("ipykernel.zmqshell", sys.modules[__name__])
        if not os.environ.get("MPLBACKEND"):
            os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        shell: ZMQInteractiveShell = ZMQInteractiveShell.instance(
            parent=self,
            profile_dir=self.profile_dir,
            ipython_dir=self.ipython_dir,
            compiler_class=_Compiler,
            display_pub_class=_Displays,
            displayhook_class=XDisplayHook,
        )
        self.shell = shell
        shell.configurables.append(self)
        self.init_gui_pylab()
        magics.load_ipython_extension(shell)
        shell.extension_manager.loaded.add(magics.__name__)
        shell.events.register("pre_run_cell", StaleBreakpoints().check)
        self.init_extensions()
        self.init_code()
        return shell

    def init_crash_handler(self) -> None:
        """IPython's would prompt on a terminal that the kernel lacks."""
