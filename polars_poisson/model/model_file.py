"""The layout of a saved model. A change here needs a new `VERSION` and a migration."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

FORMAT = "polars_poisson model"
VERSION = 1

Vector = list[float]
Matrix = list[Vector]


class Record(BaseModel):
    # JSON has no NaN or infinity, so they are written as text.
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")


class SavedVariable(Record):
    name: str
    kind: Literal["factor", "number", "score", "scale", "poly", "ns"]
    source: str
    degree: int


class SavedPart(Record):
    terms: list[list[int]]
    intercept: bool
    absorbed: list[int]


class SavedSpec(Record):
    """`response`, `offsets` and `measures` are in the syntax of formulas."""

    formula: str
    zero: str | None
    family: Literal["poisson", "quasipoisson", "negbin", "zip"]
    response: str
    offsets: list[str]
    measures: dict[Literal["exposure", "weights", "freq"], str]
    variables: list[SavedVariable]
    parts: list[SavedPart]


class SavedLearnt(Record):
    levels: list[str] | None = None
    knots: Vector | None = None
    centres: Vector | None = None
    norms: Vector | None = None


class SavedPredictor(Record):
    coefficients: Vector
    free: list[int]
    aliased: list[int]
    separated: list[int]
    rank: int
    derived_at: list[int]
    derived: Matrix
    directions: Matrix
    alias_probe: Vector | None
    limit_probe: Vector | None


class SavedCovariance(Record):
    """Matrices are flattened."""

    kind: str
    cluster: list[str]
    matrix: Vector
    floor: Vector | None
    information: Vector


class SavedFit(Record):
    learnt: list[SavedLearnt]
    level_exposure: Matrix
    level_events: Matrix
    covariance: SavedCovariance


class SavedSingle(SavedFit):
    predictors: list[SavedPredictor]
    statistics: dict[str, bool | float]
    dropped: dict[str, int]
    rank_is_bound: bool


class SavedStack(SavedFit):
    """Arrays are flattened, group by group."""

    members: list[int]
    coefficients: Vector
    owns: list[bool]
    present: list[bool]
    statistics: dict[str, Vector]


class SavedKey(Record):
    """Dates and times are kept as their whole numbers; `parameters` complete the type."""

    name: str
    dtype: str
    parameters: list[list[str] | str | int | None]
    values: list[str | None]


class SavedModel(Record):
    """Without `keys` there is one fit, `singles[0]`."""

    spec: SavedSpec
    keys: list[SavedKey]
    singles: dict[int, SavedSingle]
    stacks: list[SavedStack]
    failures: dict[int, str]
