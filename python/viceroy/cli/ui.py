import contextlib
import signal
import socket
import threading
from typing import Annotated

import typer

from viceroy._commands.job import Job
from viceroy.cli._reporting import Controller, From, refusals


def command(
    source: From = None,
    port: Annotated[int, typer.Option(help="On 127.0.0.1. By default, a free one.")] = 0,
    controller: Controller = None,
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = False,
) -> None:
    """Serve the dashboard to a browser on this machine, or through ssh -L, until Ctrl-C."""
    from viceroy.ui import serve
    from viceroy.ui._editor import serve_editor

    with refusals():
        run = Job(source=source, controller=controller).open()
        if stdio:
            return serve_editor(run)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with serve(run, port=port) as server, contextlib.suppress(KeyboardInterrupt):
            typer.echo(server.url)
            tunnel = f"ssh -N -L {server.port}:127.0.0.1:{server.port} {socket.gethostname()}"
            typer.echo(f"From another machine, first run: {tunnel}\nCtrl-C stops it.", err=True)
            threading.Event().wait()
