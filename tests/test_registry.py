"""Methods and probes register under the name of their module, and every public name is documented."""

import inspect
from dataclasses import dataclass, is_dataclass

import pytest

import interp_unlearn as iu
from helpers.commands import invoke_cli
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.registry import Registry
from interp_unlearn.settings import describe_settings
from interp_unlearn.unlearning.methods.base import METHODS


@pytest.mark.parametrize(("registry", "command"), [(METHODS, "unlearn"), (PROBES, "probe")])
def test_each_module_registers_its_name_and_the_command_lists_it(registry, command):
    help_text = "".join(invoke_cli(command, "--help").stdout.split())
    assert len(registry) >= 7
    for name, plugin_class in registry.items():
        assert plugin_class.__module__.rpartition(".")[2] == name.replace("-", "_")
        assert name in help_text


def test_the_stored_description_does_not_depend_on_the_class_name():
    @Registry("method", "interp_unlearn.unlearning.methods").register("mine", "Mine")
    @dataclass
    class Renamed:
        beta: float = 0.5

    assert describe_settings(Renamed()) == "Mine(beta=0.5)"


def test_every_public_function_and_record_documents_its_parameters():
    members = [getattr(iu, name) for name in iu.__all__] + [*METHODS.values(), *PROBES.values()]
    undocumented = []
    for member in members:
        names = []
        if inspect.isfunction(member):
            names = list(inspect.signature(member).parameters)
        elif is_dataclass(member):
            names = list(inspect.get_annotations(member))
        undocumented += [f"{member.__name__}.{name}" for name in names if f"{name}:" not in (member.__doc__ or "")]
    assert not undocumented
