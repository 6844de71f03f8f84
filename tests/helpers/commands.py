"""Run the command line in this process."""

from typer.testing import CliRunner

from interp_unlearn.cli import app


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
