"""The state of a fit, and the versioned dictionary in which a pickle holds it.

The dictionary has builtin types, NumPy arrays, conjax's public classes, and objects of the frame
libraries and of formulaic. So the private classes here can change without breaking a pickle.
"""

import ast
from typing import Any, NamedTuple

import narwhals as nw

from .._groups.rows import GroupedRows
from .._tuning.pooling import PopulationDraws
from .design import Design
from .fitting import Estimate
from .formulas import Expression
from .frames import Frame
from .model import Model
from .options import Options
from .sample import Sample

FORMAT_VERSION = 1


class FitState(NamedTuple):
    model: Model
    options: Options
    template: Frame
    """An empty frame of the data's library."""
    sample: Sample
    estimate: Estimate


def serialize_state(state: FitState) -> dict[str, Any]:
    model, options, template, sample, estimate = state
    assert model.response is not None

    def write_frame(frame: Frame | None) -> Any:
        return None if frame is None else frame.to_native()

    return {
        "version": FORMAT_VERSION,
        "formula": model.formula,
        "expressions": [(x.source, ast.unparse(x.tree)) for x in (model.response, *model.factors)],
        "model_spec": model.design.spec,
        "kinds": model.design.kinds,
        "dtypes": model.dtypes,
        "transform_state": model.state,
        "non_elementwise_label": model.non_elementwise_label,
        "options": options._asdict(),
        "template": write_frame(template),
        "row_keys": write_frame(sample.keys),
        "rows": sample.blocks and [block._asdict() for block in sample.blocks],
        "constant_factor": sample.constant_factor,
        "dropped": sample.dropped_count,
        "model_keys": write_frame(estimate.keys),
        "statistics": estimate.statistics,
        "prior": estimate.prior,
        "posterior": estimate.posterior,
        "converged": estimate.converged,
        "population": estimate.population and estimate.population._asdict(),
        "ar_coefficients": estimate.ar_coefficients,
        "is_incomplete": estimate.is_incomplete,
    }


def deserialize_state(stored: dict[str, Any]) -> FitState:
    version = stored.get("version")
    if version != FORMAT_VERSION:
        advice = "Fit again" if version is None else "It needs a newer conjax"
        raise ValueError(
            f"The pickled Fit has format version {version}, and this conjax reads version "
            f"{FORMAT_VERSION}. {advice}."
        )

    def read_frame(name: str) -> Any:
        return None if stored[name] is None else nw.from_native(stored[name], eager_only=True)

    options = Options(**stored["options"])
    response, *factors = (
        Expression(source, ast.parse(code, mode="eval").body)
        for source, code in stored["expressions"]
    )
    model = Model(
        stored["formula"],
        response,
        factors,
        Design(stored["model_spec"], stored["kinds"]),
        options.key_columns,
        options.weights,
        stored["dtypes"],
        stored["transform_state"],
        stored["non_elementwise_label"],
    )
    blocks = stored["rows"] and tuple(GroupedRows(**block) for block in stored["rows"])
    sample = Sample(read_frame("row_keys"), blocks, stored["constant_factor"], stored["dropped"])
    estimate = Estimate(
        read_frame("model_keys"),
        stored["statistics"],
        stored["prior"],
        stored["posterior"],
        stored["converged"],
        stored["population"] and PopulationDraws(**stored["population"]),
        stored["ar_coefficients"],
        stored["is_incomplete"],
    )
    return FitState(model, options, read_frame("template"), sample, estimate)
