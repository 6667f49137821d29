from viceroy.cli._reporting import AsJson, Controller, joined, show


def command(controller: Controller = None, as_json: AsJson = False) -> None:
    """Draw the meshes, each under the one that owns it."""
    from viceroy.top import meshes

    with joined(controller):
        show(meshes(), as_json)
