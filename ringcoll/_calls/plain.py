"""What the C extension asks of a plan, once for each signature and dtype. csrc/plans.c keeps it."""

from functools import lru_cache
from typing import Any

import numpy as np

from ringcoll._algorithms.choose import Algorithm
from ringcoll._algorithms.schedule import Schedule
from ringcoll._arrays import torch_tensors
from ringcoll._arrays.containers import maker_of
from ringcoll._arrays.elements import element_of, has_gaps, is_native
from ringcoll._arrays.operands import TENSOR
from ringcoll._arrays.per_host import per_host_arrays
from ringcoll._calls.functions import Function
from ringcoll._calls.notes import read_roots_input, write_type
from ringcoll._calls.options import check_element, read_signature
from ringcoll._calls.plan import Plan, Planner
from ringcoll._calls.python_values import integer_rule
from ringcoll._calls.shapes import RULES
from ringcoll._extension import as_bytes
from ringcoll._kernels.kernel import op_code
from ringcoll._ops import Adasum, MaxLoc, MinLoc


class PlainPlans:
    """An answer of None leaves the call to Python."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._rank, self._ranks = planner, planner.me.rank, planner.me.size
        limits = planner.limits.fold_bytes, planner.limits.direct_bytes
        self.ring = self._rank, self._ranks, *limits, per_host_arrays

    def plan(self, function: Function, given: dict[str, Any]) -> tuple[Any, ...] | None:
        if not function.collective:
            return None
        plan = self._planner.plan(signature := read_signature(function, self._ranks, given))
        if plan.op == Adasum or signature.op in (MaxLoc, MinLoc):  # to which (1, 2) is a pair
            return None
        most, dtype = integer_rule(signature.op, self._ranks)
        roles = (
            function.grouped,
            self._rank == signature.root,
            plan.gives_identity,
            *RULES[signature.collective],
        )
        integers = most, -1 if dtype is None else dtype.num
        return plan, plan.digest, function.tag(), op_code(plan.op), *roles, *integers

    def kernel(self, plan: Plan, x: Any) -> tuple[Any, ...] | None:
        is_array = type(x) is np.ndarray
        if is_array and not is_native(x.dtype):  # C cannot see that in a record
            return None
        element = element_of(x.dtype) if is_array else torch_tensors.element_for(x.dtype)
        check_element(plan.signature, element)
        type_code, itemsize, room, in_c, _ = plan.kernel(element)
        dtype, packed = x.dtype if is_array else element.storage, b""
        if RULES[plan.signature.collective].only_root_reads:
            packed = write_type(element, dtype, None)
        elif plan.gives_identity:
            packed = plan.identity(element).tobytes()
        return (
            (element.digest, type_code, itemsize, room, has_gaps(dtype), packed) if in_c else None
        )

    def schedule(self, plan: Plan, algorithm: int) -> Schedule:
        return plan.schedule(Algorithm(algorithm))

    @staticmethod
    def unwrap(container: Any) -> tuple[Any, Any] | None:
        """For a subclass of dict or tuple: an exact one with its members, and its maker."""
        if isinstance(container, dict):
            return dict(container.items()), maker_of(container)
        return (tuple(container), maker_of(container)) if hasattr(container, "_make") else None

    @staticmethod
    @lru_cache(maxsize=64)
    def example(kind: int, packed: bytes) -> Any:
        """An empty array or tensor of the type that a root has told of."""
        x, _ = read_roots_input(as_bytes([kind, 1, 0]) + packed, 0)
        if x.meaning:
            return None
        return torch_tensors.new_tensor(None, (0,), x.element) if x.kind is TENSOR else x.array
