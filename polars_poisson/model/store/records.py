"""The layout of a saved model. A change here needs a new `VERSION` and a migration."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from polars_poisson.model.store.packing import Packed

FORMAT = "polars_poisson model"
VERSION = 2


class Record(BaseModel):
    # JSON has no NaN or infinity, so they are written as text.
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")


class SavedVariable(Record):
    name: str
    kind: Literal["factor", "number", "score", "scale", "poly", "ns", "s"]
    source: str
    degree: int
    period: float | None = None
    effect: Literal["fixed", "random", "penalised"] = "fixed"


class SavedPart(Record):
    terms: list[list[int]]
    intercept: bool
    absorbed: list[int]
    shrunk: list[int] = []


class SavedPenalty(Record):
    strength: float | list[float] | None
    l1_ratio: float
    folds: int | str
    seed: int
    exempt: list[str]


class SavedType(Record):
    """A column's type by its name in Polars, with the `parameters` that complete it."""

    name: str
    dtype: str
    parameters: list[list[str] | str | int | None]


class SavedSpec(Record):
    """`response`, `offsets` and `measures` are in the syntax of formulas."""

    formula: str
    zero: str | None
    family: str
    response: str
    offsets: list[str]
    measures: dict[Literal["exposure", "weights", "freq"], str]
    variables: list[SavedVariable]
    parts: list[SavedPart]
    is_table: bool = False
    left_out: str = ""
    penalty: SavedPenalty | None = None
    mean_weight: float = 1.0
    types: list[SavedType] = []


class SavedRecipe(Record):
    """Pairs of a name and its SQL, in order, and the options for reading files."""

    columns: list[tuple[str, str]] = []
    reading: dict[str, str | int | list[str]] = {}
    floats: dict[str, int] = {}


class SavedLearnt(Record):
    levels: list[str] | None = None
    moved_from: NonNegativeInt = 0
    is_ordered: bool = False
    scores: Packed | None = None
    knots: Packed | None = None
    centres: Packed | None = None
    norms: Packed | None = None
    centre: float | None = None
    heights: Packed | None = None
    roughness: Packed | None = None
    values: Packed | None = None


class SavedRay(Record):
    vector: Packed
    noise: float
    share: float


class SavedPredictor(Record):
    """`aliased`, `separated` and `inactive` are flat places among the groups' columns."""

    coefficients: Packed
    free: list[int]
    aliased: list[int]
    separated: list[int]
    inactive: list[int] = []
    rank: Packed
    derived_at: list[int]
    derived: Packed
    directions: list[SavedRay]
    alias_probe: SavedRay | None
    limit_probe: SavedRay | None


class SavedCovariance(Record):
    """The model's own `matrix` is left out: it follows from the information, which is sparse."""

    kind: str
    cluster: list[str]
    about: str = ""
    counts: Packed | None
    information: Packed
    matrix: Packed | None
    noise: Packed | None
    exact: Packed | None


class SavedLevels(Record):
    """The regression is dense `at` some columns. Its other `entries` are at flat `places`."""

    at: list[int]
    dense: Packed
    places: Packed
    entries: Packed
    noise: Packed
    extra: Packed


class SavedShrinkage(Record):
    ridge: Packed
    parameters: float
    std_devs: Packed
    log_errors: Packed
    levels: SavedLevels | None
    path: Packed | None
    held: tuple[int, ...]


class SavedFit(Record):
    """In a stack, arrays have a leading axis over the members."""

    members: list[int]
    is_stack: bool
    learnt: list[SavedLearnt]
    level_exposure: list[Packed]
    level_events: list[Packed]
    predictors: list[SavedPredictor]
    covariance: SavedCovariance
    statistics: dict[str, Packed]
    dropped: dict[str, int] = {}
    rank_is_bound: bool = False
    shrinkage: SavedShrinkage | None = None


class SavedKey(SavedType):
    """Dates and times are kept as their whole numbers."""

    values: list[str | None]


class SavedModel(Record):
    """Without `keys` there is one fit, of group 0."""

    spec: SavedSpec
    recipe: SavedRecipe = SavedRecipe()
    keys: list[SavedKey]
    fits: list[SavedFit]
    failures: dict[int, str]
    error_ratio: float = float("nan")
    better_family: str | None = None
