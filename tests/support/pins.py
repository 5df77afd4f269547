"""Whether the project installs beside a server."""

import tomllib

from packaging.requirements import Requirement

from support.archives import REPOSITORY


def assert_admits_pins(server):
    """Our requirements, with the `kernels` extra, must admit every version that this distribution pins."""
    theirs = {own.name: own.specifier for own in map(Requirement, server.requires) if not own.marker}
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    ours = list(map(Requirement, project["dependencies"] + project["optional-dependencies"]["kernels"]))
    pins = [(own, pin.version) for own in ours for pin in theirs.get(own.name, ()) if pin.operator == "=="]
    assert "torch" in {own.name for own, _ in pins} and all(version in own.specifier for own, version in pins)
