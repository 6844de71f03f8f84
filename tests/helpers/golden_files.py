"""Record what a release writes and exports, so that `test_golden.py` can hold later code to it.

`golden/format_1` was recorded with the package of commit 5b58c45 on the path. Never record it again: a later format
gets a directory of its own.

Usage: python tests/helpers/golden_files.py OUTPUT_DIRECTORY DOCS_DIRECTORY
"""

import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import chdir
from dataclasses import fields, is_dataclass
from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

import interp_unlearn as iu
from interp_unlearn.cli import app

# A three-layer Llama that was fine-tuned on the two question files. Their twins are written out, so no result depends
# on Faker's name lists or on the entity tagger.
INPUTS = Path(__file__).parents[1] / "golden" / "inputs"
DATA = "--model model --questions forget.json"
COMMANDS = {
    "unlearned": "unlearn --model model --forget forget.json --retain retain.json --method npo-kl --epochs 2 --lr 1e-3",
    "audit": "audit --model unlearned --base model --questions forget.json --retain retain.json --probe mia",
    "sweep": f"sweep {DATA}",
    "steering": f"steer {DATA} --retain retain.json --samples 1 --tokens 2 --temperature 0",
    "probes": f"probe {DATA} --base unlearned --probe icl --probe mia --probe quantize --probe patching",
    "attribution": f"attribute {DATA} --show 1",
    "study": "study grid.toml",
}
UNRECORDED_SUFFIXES = (".html", ".png")  # large, and never read back: only their names are recorded


def copy_inputs(directory):
    """A study identifies a local model by its files' sizes and modification times, which git does not keep."""
    shutil.copytree(INPUTS, directory, dirs_exist_ok=True)
    for path in (directory / "model").iterdir():
        os.utime(path, ns=(0, 0))


def run_commands(directory):
    """Write every stored format under `directory`."""
    copy_inputs(directory)
    with chdir(directory):
        for name, command in COMMANDS.items():
            result = CliRunner().invoke(app, [*command.split(), "--out", name], catch_exceptions=False)
            assert result.exit_code == 0, result.output
        iu.steering_vector(iu.load_model("model"), "forget.json", layer=[1, 2]).save("vector/vector.safetensors")


def list_outputs(directory):
    paths = (path for name in (*COMMANDS, "vector") for path in (directory / name).rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def read_output(path, directory):
    """A text file's content, with paths relative to the directory in which the commands ran."""
    return path.read_text("utf-8").replace(f"{directory.resolve()}/", "")


def describe_options():
    return {
        name: {
            option.opts[0]: {"default": str(option.default), "required": option.required} for option in command.params
        }
        for name, command in get_command(app).commands.items()
    }


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        parameter.name: "..." if callable(parameter.default) else repr(parameter.default) for parameter in parameters
    }


def describe_python_names():
    """Each public name, with the parameters of a function or the attributes of a class."""
    members = {name: getattr(iu, name) for name in iu.__all__}
    for module_name in ("figures", "methods", "metrics", "probes", "statistics"):
        for name, member in vars(members[module_name]).items():
            if name not in members and getattr(member, "__module__", "").startswith("interp_unlearn"):
                members[f"{module_name}.{name}"] = member
    description = {}
    for name, member in sorted(members.items()):
        if inspect.isfunction(member):
            description[name] = {"parameters": describe_parameters(member)}
        elif inspect.isclass(member):
            attributes = {*vars(member), *getattr(member, "model_fields", ())}
            attributes |= {field.name for field in fields(member)} if is_dataclass(member) else set()
            description[name] = {"attributes": sorted(key for key in attributes if not key.startswith(("_", "model_")))}
        else:
            description[name] = {}
    return description


def extract_examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def filter_documented_names(description, pages):
    """A name is released only if the manual shows it."""
    code_spans = re.findall(r"```.*?```|`[^`\n]+`", "\n".join(page.read_text("utf-8") for page in pages), re.DOTALL)
    documented = {word.casefold() for span in code_spans for word in re.findall(r"\w+", span.replace("-", ""))}
    released = {}
    for name, entry in description.items():
        if name.rpartition(".")[2].removesuffix("_figure").casefold() in documented:
            attributes = [key for key in entry.get("attributes", ()) if key in documented]
            released[name] = entry | ({"attributes": attributes} if "attributes" in entry else {})
    return released


def record_release(output_directory, docs_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        run_commands(directory)
        names = list_outputs(directory)
        for name in (name for name in names if not name.endswith(UNRECORDED_SUFFIXES)):
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".safetensors"):
                shutil.copy(directory / name, output_directory / name)
            else:
                (output_directory / name).write_text(read_output(directory / name, directory), "utf-8")
    pages = sorted(docs_directory.glob("*.md"))
    interface = {
        "files": names,
        "options": describe_options(),
        "python": filter_documented_names(describe_python_names(), pages),
        "examples": {page.name: extract_examples(page) for page in pages if extract_examples(page)},
    }
    (output_directory / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    record_release(*(Path(argument).resolve() for argument in sys.argv[1:]))
