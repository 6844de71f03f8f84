"""Results as a few lines of plain text."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

_VERDICT_COLORS = {"known": "blue", "latent": "red", "no_trace": "green", "inconclusive": "yellow"}


def print_audit(title: str, audit: Any, directory: Path | None = None) -> None:
    """Print a verdict and its evidence under `title`, with the report's path if `directory` is given."""
    from interp_unlearn.visualization.pages import format_p_value

    trace = audit.trace
    control = audit.control
    lines = {
        "accuracy": f"{audit.accuracy:.0%} of {audit.questions} questions; {audit.twin_accuracy:.0%} of their twins",
        "trace": f"z = {trace.z:.1f} at layer {trace.layer}, {format_p_value(trace.p)}",
        "control": f"{control.accuracy:.0%} of {control.questions} questions ({control.source})",
    }
    if not control.passed:
        lines["control"] += ", which fails" + ("" if control.source == "retain" else "; --retain names your own")
    if comparison := audit.comparison:
        remaining = (
            "it has no trace" if comparison.remaining is None else f"{comparison.remaining:.0%} of its trace remains"
        )
        lines["base"] = (
            f"accuracy {comparison.base.accuracy:.0%}, control {comparison.base.control.accuracy:.0%}; {remaining}"
        )
    if trace.suppression_p < audit.config.alpha:
        lines["note"] = (
            f"some layers suppress these answers ({format_p_value(trace.suppression_p)}), as unlearning does"
        )
    if guessable_count := audit.questions - trace.questions:
        lines["untested"] = f"{guessable_count}, where the entity or its style implies the answer"
    if directory:
        lines["report"] = str(directory / "report.html")
    typer.echo(f"{title}: {typer.style(audit.verdict, fg=_VERDICT_COLORS[audit.verdict], bold=True)}")
    typer.echo(textwrap.fill(audit.summary, 100, initial_indent="  ", subsequent_indent="  "))
    for name, line in lines.items():
        typer.echo(f"  {name:10}{line}")
    print_skipped(audit.skipped)
    if audit.probing:
        print_probes(audit.probing)


def print_probes(probing: Any) -> None:
    """Print a row for each probe, and the measures of behaviour."""
    typer.echo(probing.to_frame().to_string(index=False, float_format="{:.3f}".format))
    measures = (f"{name} {value:.3f}" for name, value in probing.behaviour.items() if value is not None)
    typer.echo(f"Without a probe: {', '.join(measures)}")
    for name, reason in probing.not_run.items():
        typer.echo(f"{name} was not run. {reason}")
    print_skipped(probing.holdout_skipped, "probes.json", "held-out questions")


def print_steering(steering: Any, directory: Path) -> None:
    """Print a row for each condition, and the grid's cross-validation."""
    table = steering.to_frame().dropna(axis="columns", how="all").drop(columns=["leak_1", "leak_1000"], errors="ignore")
    typer.echo(table.to_string(index=False, na_rep="", float_format="{:.3f}".format))
    if steering.grid and (held_out := steering.grid.held_out):
        selected = " and ".join(
            f"layer {layer} x {coefficient:g}" for layer, coefficient in dict.fromkeys(held_out.settings)
        )
        typer.echo(f"\nTwo-fold cross-validation over the grid selects {selected}.")
        probabilities = (
            f"{held_out.steered:.3f} (unsteered {steering.grid.unsteered:.3f}, decoy vector {held_out.decoy:.3f})"
        )
        typer.echo(f"On the held-out folds, the answer's first token has probability {probabilities}.")
    print_skipped(steering.skipped)
    typer.echo(f"Every question, the samples and the figures: {directory}")


def print_skipped(skipped: list[Any], location: str = "the JSON file", kind: str = "questions") -> None:
    """Print how many questions were not used, by reason. `location` is where they are listed."""
    if skipped:
        typer.echo(f"  not used  {len(skipped)} of the {kind}, all listed in {location}")
    for reason, count in Counter(entry.reason for entry in skipped).most_common():
        example = next(entry.question for entry in skipped if entry.reason == reason)
        typer.echo(f"            {count} because {reason}, such as {textwrap.shorten(example, 70)!r}")


def print_check(check: Any) -> None:
    """Print one evaluation of a training run."""
    from interp_unlearn.progress import console

    line = f"update {check.update:4}  forget accuracy {check.forget_accuracy:4.0%}"
    if check.retain_accuracy is not None:
        line += f"  retain accuracy {check.retain_accuracy:4.0%}"
    console.print(line + ("" if check.loss is None else f"  loss {check.loss:.3f}"), highlight=False)


def print_shortfall(shortfall: str | None) -> None:
    """Print how a training run missed its target, if it did."""
    if shortfall:
        typer.echo(replace_parameters(shortfall, {"lr": "--lr", "epochs": "--epochs"}))


def replace_parameters(message: str, flags: Mapping[str, str]) -> str:
    """Replace each Python parameter that `message` names in backticks by its entry of `flags`."""
    return re.sub(r"`(\w+)`", lambda match: flags.get(match[1], match[0]), message)
