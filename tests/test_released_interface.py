"""A program written against a release keeps working: its names, arguments, flags and routes all stay."""

import inspect
import json
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

from mpd.cli import COMMANDS, main
from mpd.serving.server.admission import ServerLimits
from mpd.serving.server.app import App
from mpd.serving.server.registry import LoadOptions, ModelRegistry

RELEASED = json.loads((Path(__file__).parent / "released_interface.json").read_text())


@pytest.mark.parametrize(("name", "arguments"), RELEASED["names"].items())
def test_a_name_keeps_its_arguments_and_their_places(name, arguments):
    found = resolve_name(name)
    if arguments is None:
        return
    now = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
    assert set(arguments) <= {p.name for p in now}
    by_place = [p.name for p in now if p.kind is p.POSITIONAL_OR_KEYWORD][: len(arguments)]
    assert by_place == arguments[: len(by_place)]
    assert [p.name for p in now if p.name not in arguments and p.default is p.empty] == []


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items())
def test_a_command_keeps_its_flags(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(flags) <= set(re.findall(r"(?m)^  (--[\w-]+)", capsys.readouterr().out))


def test_the_server_keeps_its_routes():
    paths = App(ModelRegistry({}, LoadOptions(), ServerLimits()), None).openapi()["paths"]
    assert set(RELEASED["routes"]) <= {f"{method.upper()} {path}" for path in paths for method in paths[path]}


def test_every_flag_in_the_docs_commands_is_pinned():
    root = Path(__file__).parents[1]
    text = "\n".join(page.read_text("utf-8") for page in (root / "README.md", *root.glob("docs/*.md")))
    commands = re.findall(r"(?m)(?:^|`|\$ )mpd (\w+) ([^`\n&#]*)", text.replace("\\\n", ""))
    used = {(command, flag) for command, rest in commands for flag in re.findall(r"--[a-z][\w-]*", rest)}
    pinned = {(command, flag) for command, flags in RELEASED["flags"].items() for flag in flags}
    assert len(used) > 50 and used - pinned == set()
    assert set(RELEASED["flags"]) == set(COMMANDS)
