"""Loading the state of another rank's optimizer, whose parameters may be arranged differently."""

from typing import Any, NamedTuple

from ringcoll.horovod.torch._compare import require_same
from ringcoll.horovod.torch._parameters import (
    by_name,
    options_of,
    require_same_order,
    sample_unnamed,
)
from ringcoll.horovod.torch.optimizer import Distributed


class Layout(NamedTuple):
    groups: list[list[str]]
    shapes: dict[str, tuple[int, ...]]
    samples: dict[str, str]


def layout_of(optimizer: Any, model: Any) -> Layout:
    known = optimizer._settings.names if isinstance(optimizer, Distributed) else {}
    if model is not None:
        known = known or {parameter: name for name, parameter in model.named_parameters()}
    parameters = by_name(optimizer, known)
    names = {parameter: name for name, parameter in parameters.items()}
    return Layout(
        [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups],
        {name: tuple(parameter.shape) for name, parameter in parameters.items()},
        sample_unnamed(parameters, known),
    )


def require_same_parameters(layouts: dict[int, Layout]) -> None:
    require_same_order(
        {rank: own.samples for rank, own in layouts.items()}, "pass model to match them by name"
    )
    require_same(
        {
            rank: {f"parameter {name}": f"of shape {shape}" for name, shape in own.shapes.items()}
            for rank, own in layouts.items()
        },
        "every rank's optimizer must have the same parameters",
    )


def load(optimizer: Any, state: dict[str, Any], theirs: Layout, own: Layout) -> None:
    if theirs.groups != own.groups:
        state["param_groups"] = _regrouped(optimizer, state["param_groups"], theirs, own)
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(state)
    # Loading makes new dicts, but the program may hold the old ones to set its learning rate.
    for group, loaded in zip(groups, optimizer.param_groups):
        for key in group.keys() - loaded.keys():
            del group[key]
        group.update(loaded)
    optimizer.param_groups[: len(groups)] = groups


def _regrouped(
    optimizer: Any, saved: list[dict[str, Any]], theirs: Layout, own: Layout
) -> list[dict[str, Any]]:
    """The saved groups in this rank's arrangement, since torch pairs parameters by position."""
    ids: dict[str, int] = {}
    homes = {}
    for names, group in zip(theirs.groups, saved):
        ids.update(zip(names, group["params"]))
        homes.update(dict.fromkeys(names, group))
    groups = []
    for names, group in zip(own.groups, optimizer.param_groups):
        home = homes[names[0]] if names else group
        for name in names:
            if options_of(optimizer, homes[name]) != options_of(optimizer, home):
                raise ValueError(
                    f"parameters {names[0]} and {name} have different options on the root, "
                    "but are in one group on this rank"
                )
        options = {key: value for key, value in home.items() if key != "param_names"}
        groups.append(options | {"params": [ids[name] for name in names]})
    return groups
