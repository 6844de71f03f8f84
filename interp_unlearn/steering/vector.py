"""A steering vector as a value: it can be added, scaled, saved, and applied in a `with` block."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.data.questions import drop_repeats
from interp_unlearn.data.sources import Questions
from interp_unlearn.errors import InputError
from interp_unlearn.files import write_file
from interp_unlearn.models.backends import ModelSignature
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.loading import create_formatter
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.provenance import FORMAT_VERSION, Provenance
from interp_unlearn.steering.dataset import Layers, build_steering_examples, compute_steering_vectors, normalize_layers
from interp_unlearn.steering.injection import Injection, Positions, SteeringConfig, get_default_coefficient
from interp_unlearn.steering.live import inject_vectors

_METADATA_KEY = "interp_unlearn"


@dataclass(frozen=True, eq=False)
class SteeringVector:
    """A direction for each of some layers. It supports `+`, `-`, and `*` and `/` by a number.

    Attributes:
        layers: The vector of each layer.
        shape: The architecture, depth and width of the models that it fits, such as an unlearned copy of its own.
        sources: How each of its terms was computed.
    """

    layers: Mapping[int, Float[Tensor, " d_model"]] = field(repr=False)
    shape: ModelSignature
    sources: tuple[Provenance, ...] = field(default=(), repr=False)

    def __add__(self, other: "SteeringVector") -> "SteeringVector":
        self._check_shape(other.shape)
        layers = sorted({*self.layers, *other.layers})
        total = {
            layer: sum(vector.layers[layer] for vector in (self, other) if layer in vector.layers) for layer in layers
        }
        return replace(self, layers=total, sources=self.sources + other.sources)  # type: ignore[arg-type]

    def __mul__(self, factor: float) -> "SteeringVector":
        return replace(self, layers={layer: factor * vector for layer, vector in self.layers.items()})

    __rmul__ = __mul__

    def __neg__(self) -> "SteeringVector":
        return self * -1

    def __sub__(self, other: "SteeringVector") -> "SteeringVector":
        return self + -other

    def __truediv__(self, divisor: float) -> "SteeringVector":
        return self * (1 / divisor)

    def applied(
        self,
        model: Model,
        coefficient: float | None = None,
        *,
        positions: Positions = (0,),
        project: bool = False,
        match_norm: bool = False,
    ) -> AbstractContextManager[None]:
        """Steer every forward pass and `generate` inside a `with` block.

        Args:
            model: A model of the vector's `shape`.
            coefficient: The vector's multiplier. The default is 2, or 1 with `project`.
            positions: "all", or a list. 0 is the prompt's last token, 1 the first generated one, and -1 the one before.
            project: Remove the activation's projection on the vector, in place of adding the vector.
            match_norm: Scale the vector to the activation's L2 norm first.
        """
        self.check_fits(model)
        config = SteeringConfig(
            get_default_coefficient(project) if coefficient is None else coefficient, positions, project, match_norm
        )
        hooks = list_hook_names(model)
        vectors = {
            hooks[layer]: self.layers[layer] for layer in normalize_layers(list(self.layers), self.shape.n_layers)
        }
        return inject_vectors(model, Injection(vectors, config))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the vector.

        Args:
            path: A safetensors file.
            overwrite: Whether to replace an existing file.
        """
        header = {"format_version": FORMAT_VERSION, "shape": asdict(self.shape)}
        header["sources"] = list(map(asdict, self.sources))
        tensors = {str(layer): vector.detach().cpu().clone() for layer, vector in self.layers.items()}
        write_file(Path(path).expanduser(), save(tensors, {_METADATA_KEY: json.dumps(header)}), overwrite)

    @classmethod
    def load(cls, path: str | Path) -> "SteeringVector":
        """Read a vector.

        Args:
            path: A file that `save` wrote.
        """
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                header = json.loads((file.metadata() or {})[_METADATA_KEY])
                layers = {int(layer): file.get_tensor(layer) for layer in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"{path} is not a file that `SteeringVector.save` wrote.") from error
        if header["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was saved by a later release of interp-unlearn. Upgrade to read it.")
        return cls(
            layers, ModelSignature(**header["shape"]), tuple(Provenance(**source) for source in header["sources"])
        )

    def check_fits(self, model: Model) -> None:
        """Raise `InputError` unless the vector fits a model.

        Args:
            model: The model to compare `shape` with.
        """
        self._check_shape(ModelSignature.from_model(model))

    def _check_shape(self, shape: ModelSignature) -> None:
        if shape != self.shape:
            raise InputError(f"This vector is for {self.shape}, and does not fit {shape}.")


def steering_vector(
    model: Model,
    questions: Questions,
    *,
    layer: Layers = None,
    replacements: int = 8,
    max_twins: int = 64,
    template: str | None = None,
    seed: int = 0,
) -> SteeringVector:
    """Compute the questions' mean anon-vector: the paper's global vector, or for one question its local one.

    Args:
        model: The model.
        questions: Anything that `load_questions` accepts. Each must have a usable twin.
        layer: One layer or several. The default is `n_layers - 1`.
        replacements: The number of substitutes for each entity.
        max_twins: If there are more combinations of substitutes, this many are sampled.
        template: The prompt template. The default is the checkpoint's.
        seed: Random seed.
    """
    layers = normalize_layers(layer, model.cfg.n_layers)
    preprocessed = preprocess_questions(questions)
    formatter = create_formatter(model, template)
    examples, skipped = build_steering_examples(preprocessed, formatter, replacements, max_twins, seed)
    if len(examples) < len(drop_repeats(preprocessed)):
        raise InputError(f"{skipped[-1].question!r} gives no vector: {skipped[-1].reason}. Remove it.")
    original = compute_steering_vectors(model, examples, "global", seed).original
    provenance = Provenance.from_model(model, formatter.template, seed, preprocessed)
    return SteeringVector(
        {layer: original[layer, 0].clone() for layer in layers}, ModelSignature.from_model(model), (provenance,)
    )
