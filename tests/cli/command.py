"""Running the installed `arraystore` command in this process."""

import json
from importlib.metadata import entry_points

import pytest
from click.testing import CliRunner

main = entry_points(group="console_scripts")["arraystore"].load()

STORE_COMMANDS = ["ls", "show", "info", "stats", "history", "compact", "vacuum", "verify"]


def invoke(*arguments):
    """Any exception that would reach the user as a traceback fails the test."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def succeed(*arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def as_json(*arguments):
    return json.loads(succeed(*arguments, "--json"), parse_constant=pytest.fail)


def fail(*arguments, status=1):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    return result.stderr
