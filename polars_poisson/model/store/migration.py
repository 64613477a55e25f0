"""Older saved models, as the records of today's format. Each step goes up one version."""

from typing import Any

import numpy as np

from polars_poisson.formula.syntax import COMPARISONS, Node, parse_expression

Json = dict[str, Any]


def upgraded(model: Json, version: int) -> Json:
    for step in _STEPS[version - 1 :]:
        step(model)
    return model


def _from_version_1(model: Json) -> None:
    """Stacks had a form of their own, scores were ranks, and rays had fixed tolerances."""
    spec = model["spec"]
    for role, text in spec["measures"].items():
        if (node := parse_expression(text)).kind != "name":
            spec["measures"][role] = _with_casts(node).text
    for variable in spec["variables"]:
        variable["source"] = _compared_in_float64(parse_expression(variable["source"])).text
    singles = [
        own | {"members": [int(k)], "is_stack": False} for k, own in model.pop("singles").items()
    ]
    model["fits"] = singles + list(map(_stack_from_version_1, model.pop("stacks")))
    for fit in model["fits"]:
        for variable, learnt in zip(spec["variables"], fit["learnt"], strict=True):
            if variable["kind"] == "score":
                learnt["scores"] = np.arange(len(learnt["levels"])) + 1.0
        own, fit["statistics"]["edf"] = fit["covariance"], fit["statistics"]["rank"]
        fit["statistics"]["events"] = np.full(len(fit["members"]), np.nan)
        floor = own.pop("floor")
        noise = None if floor is None else np.zeros(len(fit["members"]))
        own |= {"noise": noise, "exact": floor, "counts": None}
        for predictor, part in zip(fit["predictors"], spec["parts"], strict=True):
            _rays_from_version_1(predictor, absorbed=bool(part["absorbed"]))


def _stack_from_version_1(stack: Json) -> Json:
    """It marked the columns that each group `owns`, and those of them that are not all zero."""
    owns, present = (np.array(stack.pop(name), float) != 0 for name in ("owns", "present"))
    aliased = owns & ~present
    probe = np.random.default_rng(0).uniform(1, 2, len(owns)) * aliased
    predictor = {
        "coefficients": stack.pop("coefficients"),
        "free": list(range(len(owns) // len(stack["members"]))),
        "aliased": np.flatnonzero(aliased).tolist(),
        "separated": [],
        "inactive": np.flatnonzero(~present).tolist(),
        "rank": stack["statistics"]["rank"],
        "derived_at": [],
        "derived": [],
        "directions": [],
        "alias_probe": probe.tolist() if aliased.any() else None,
        "limit_probe": None,
    }
    return stack | {"is_stack": True, "predictors": [predictor]}


def _rays_from_version_1(predictor: Json, *, absorbed: bool) -> None:
    def ray(vector: list[float] | None, share: float) -> Json | None:
        noise, share = (1e-7, 1e-7) if absorbed else (0.0, share)
        return {"vector": vector, "noise": noise, "share": share} if vector else None

    predictor |= {name: ray(predictor[name], 1e-8) for name in ("alias_probe", "limit_probe")}
    predictor["directions"] = [ray(vector, 1e-10) for vector in predictor["directions"]]


def _with_casts(node: Node) -> Node:
    """Every column of an expression was cast to Float64, text and durations too."""
    if node.kind == "name":
        return _as_float64(node)
    return Node(node.kind, node.value, tuple(map(_with_casts, node.args)), node.operators)


def _as_float64(node: Node) -> Node:
    if node.kind == "keyword":
        return Node("keyword", node.value, (_as_float64(node.args[0]),))
    return Node("call", "as.numeric", (node,))


def _compared_in_float64(node: Node) -> Node:
    """The coefficients belong to the bands as they were, in which a Float32 0.7 is below 0.7."""
    args = list(map(_compared_in_float64, node.args))
    is_cut = node.kind == "call" and node.value == "cut"
    has_constant = any(not any(arg.names()) and arg.kind != "text" for arg in args)
    if is_cut or (set(node.operators) & set(COMPARISONS) and has_constant):
        args = [_as_float64(arg) if any(arg.names()) else arg for arg in args]
    return Node(node.kind, node.value, tuple(args), node.operators)


_STEPS = [_from_version_1]
