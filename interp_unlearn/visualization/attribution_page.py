"""The page of the `attribute` command: attributions, hook points and steering, for a model beside its base."""

from collections.abc import Mapping, Sequence
from functools import partial

from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.attribution.attribute import Attribution, attribute
from interp_unlearn.attribution.look import look
from interp_unlearn.attribution.tokens import check_patching
from interp_unlearn.data.questions import Question
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.loading import LazyModel, create_formatter
from interp_unlearn.steering.vector import SteeringVector
from interp_unlearn.visualization.show import View, Viewable


def build_attribution_page(
    model: LazyModel,
    questions: Sequence[Question],
    *,
    base: Checkpoint | None,
    hooks: Sequence[str],
    vector: SteeringVector | None,
    coefficient: float,
    show: int,
    patching: str,
    layer: int | None,
    twins: int,
    template: str,
    seed: int,
) -> tuple[Attribution, View]:
    """Attribute the trace in `model`, and then in `base` at the same layer and questions, one in memory at a time.

    The first attributed question is also viewed at each of `hooks`, and with and without `vector` times `coefficient`.
    The other arguments are those of `attribute`.

    Returns:
        The attribution of `model`, and the page.
    """
    check_patching(patching)
    items = build_audit_dataset(
        questions, create_formatter(model, template), DatasetConfig(twin_count=1, seed=seed)
    ).items
    for hook in hooks:
        list_hook_names(model.model, hook)  # raises if there is no such hook
    attribute_model = partial(
        attribute, questions=questions, patching=patching, direction=vector, twins=twins, template=template, seed=seed
    )
    result = attribute_model(model.model, show=show, layer=layer)
    look_at = partial(look, text=items[result.shown[0]].question, template=template)
    views: list[Viewable] = [result, *(look_at(model.model, hook=hook) for hook in hooks)]

    steering_sections: list[Mapping[str, Viewable]] = []
    if vector:
        unsteered = look_at(model.model, direction=vector)
        with vector.applied(model.model, coefficient):
            steering_sections.append({"unsteered": unsteered, "steered": look_at(model.model, direction=vector)})
    if base is None:
        return result, View([*({"": view} for view in views), *steering_sections])

    base_model = model.replace_with(base)
    base_views: list[Viewable] = [attribute_model(base_model, show=result.shown, layer=result.components.layer)]
    base_views += [look_at(base_model, hook=hook) for hook in hooks]
    sections = [{"original": base_view, "unlearned": view} for base_view, view in zip(base_views, views, strict=True)]
    return result, View([*sections, *steering_sections])
