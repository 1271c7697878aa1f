"""An observation of a deterministic quantity has no density: it is a rigid constraint."""

from collections.abc import Iterable

from coarea.public import Model


def residual_name(name: str) -> str:
    """That of the derived quantity which holds a quantity less its observed value."""
    return f"{name}_residual"


def constrained(model: Model, names: Iterable[str]) -> Model:
    """The model given these observations. One that involves no parameter says nothing of them."""
    for name in names:
        if model.program.parameters_behind({residual_name(name)}):
            model = model.constrain(residual_name(name), name=name)
    return model
