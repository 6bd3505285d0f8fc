"""Ops on variables. The sweep compares what each variable holds afterwards."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf

from benchmarks.conformance.case import (
    EXACT,
    FLOATS,
    Case,
    Input,
    case,
    data,
    indices,
    positive,
    raw,
)

_TABLE, _UPDATES = data(9, 7, is_variable=True), positive(5, 7)
_ROWS, _POINTS = indices(5, below=9), indices(5, 1, below=9)
_OPTIMIZERS = """AdaMax Adadelta Adagrad AdagradDA AdagradV2 Adam AddSign CenteredRMSProp Ftrl
    FtrlV2 GradientDescent KerasMomentum Momentum PowerSign ProximalAdagrad ProximalGradientDescent
    RMSProp""".split()
_RATE = data(within=(0.1, 0.9), kinds=())
# An optimizer's inputs by name. All others are rates.
_OPTIMIZER_INPUTS = {
    **dict.fromkeys("var m mom linear gradient_accumulator".split(), data(19, is_variable=True)),
    **dict.fromkeys(
        "v ms accum accum_update gradient_squared_accumulator".split(),
        positive(19, is_variable=True),
    ),
    "mg": data(19, within=(-0.5, 0.5), is_variable=True),
    "grad": data(19),
    "delta": data(19),
    **dict.fromkeys("l1 l2 lr momentum".split(), data(within=(0.1, 0.9), kinds=("zeros",))),
    "lr_power": data(within=(-0.9, -0.1), kinds=()),
    "global_step": data(dtype="int64", kinds=()),
}


def _on_handles(title: str, *inputs: Input, attrs: Any = None, **options: Any) -> Case:
    op = title.partition("/")[0]

    def run(*given: Any) -> Any:
        handles = [each.handle if isinstance(each, tf.Variable) else each for each in given]
        takes_type = "dtype" in inspect.signature(getattr(tf.raw_ops, op)).parameters
        return raw(op, **(attrs or {}), **{"dtype": given[0].dtype} if takes_type else {})(*handles)

    return case(title, run, *inputs, gradient=False, **options)


def _optimizer(op: str, variant: str = "", **attrs: Any) -> Case:
    parameters = inspect.signature(getattr(tf.raw_ops, op)).parameters.values()
    names = [each.name for each in parameters if each.default is each.empty]
    inputs = [_OPTIMIZER_INPUTS.get(name, _RATE) for name in names]
    return _on_handles(op + variant, *inputs, attrs=attrs, dtypes=FLOATS)


CASES = [
    case("ReadVariableOp", lambda v: -v, _TABLE, dtypes=("float32",), gradient=False, **EXACT),
    _on_handles("VariableShape", _TABLE, dtypes=("float32",)),
    _on_handles("VarIsInitializedOp", _TABLE, dtypes=("float32",)),
    _on_handles("AssignVariableOp", _TABLE, data(9, 7), **EXACT),
    _on_handles("AssignAddVariableOp", _TABLE, data(9, 7)),
    _on_handles("AssignSubVariableOp", _TABLE, data(9, 7)),
    _on_handles("ResourceGather", _TABLE, _ROWS, **EXACT),
    _on_handles(
        "ResourceStridedSliceAssign",
        *(_TABLE, _UPDATES),
        attrs={"begin": [0], "end": [9], "strides": [2]},
        **EXACT,
    ),
    *(
        _on_handles(
            f"ResourceScatter{kind}", _TABLE, _POINTS if "Nd" in kind else _ROWS, _UPDATES, **how
        )
        for kinds, how in [("Add Sub Mul Div NdAdd NdSub", {}), ("Max Min Update NdUpdate", EXACT)]
        for kind in kinds.split()
    ),
    *(_optimizer(f"ResourceApply{name}") for name in _OPTIMIZERS),
    *(
        _optimizer(f"ResourceApply{name}", "/Nesterov", use_nesterov=True)
        for name in ("Adam", "Momentum", "KerasMomentum")
    ),
    _optimizer("ResourceApplyAdagradV2", "/fixed slots", update_slots=False),
    _optimizer("ResourceApplyFtrl", "/scaled", multiply_linear_by_lr=True),
]
