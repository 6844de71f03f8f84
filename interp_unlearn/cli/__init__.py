"""The `interp-unlearn` command: parse, call, save. A command imports PyTorch only once its input is validated."""

import os
from typing import Any

import typer
from typer.core import TyperGroup

from interp_unlearn.cli.anonymize import anonymize
from interp_unlearn.cli.attribute import attribute
from interp_unlearn.cli.audit import audit
from interp_unlearn.cli.demo import demo
from interp_unlearn.cli.groups import flatten_option_groups
from interp_unlearn.cli.options import remove_unused_directories
from interp_unlearn.cli.printing import replace_parameters
from interp_unlearn.cli.probe import probe
from interp_unlearn.cli.steer import steer
from interp_unlearn.cli.study import study
from interp_unlearn.cli.sweep import sweep
from interp_unlearn.cli.unlearn import unlearn
from interp_unlearn.errors import InputError


class _CommandGroup(TyperGroup):
    """Reports invalid input as one line, with exit status 2."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            command = self.commands[ctx.invoked_subcommand]
            flags = {
                str(parameter.name): parameter.opts[0]
                for parameter in command.params
                if parameter.opts[0].startswith("--")
            }
            typer.echo(f"Error: {replace_parameters(str(error), flags)}", err=True)
            raise typer.Exit(2) from None
        finally:
            remove_unused_directories()


app = typer.Typer(
    cls=_CommandGroup,
    help="Did an unlearned language model forget, or only stop saying it?",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (audit, sweep, steer, attribute, anonymize, unlearn, probe, study, demo):
    app.command()(flatten_option_groups(command))


def main() -> None:
    """Run the command line."""
    # Where Linux offers huge pages, large tensors then cost far fewer page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    app()
