"""What the commands say of their options."""

import pytest
from typer.testing import CliRunner

from ortgdn.cli import app


@pytest.mark.parametrize("command", ["", *(command.name for command in app.registered_commands)])
def test_flags_show_no_value(command):
    text = CliRunner().invoke(app, [*command.split(), "--help"]).output
    assert "Show this message" in text
    assert "bool" not in text.lower()
