"""Hooks on one `tf.function` object, by its private names. No class or module is patched."""

from __future__ import annotations

import enum
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_guard._compat.tf_internals import FlatCall

_MISSING = ""
try:
    from tensorflow.python.eager import context, execute, record
    from tensorflow.python.eager.polymorphic_function import concrete_function
    from tensorflow.python.ops import gradients_util, handle_data_util, resource_variable_ops
except ImportError as error:
    _MISSING = str(error)

FunctionType = type(tf.function(lambda: None))


class Role(enum.Enum):
    """Under a `GradientTape`, TensorFlow splits a trace into two functions."""

    WHOLE = ""
    FORWARD = "forward"
    BACKWARD = "backward"


class TracedFunction(NamedTuple):
    """One function that TensorFlow has made of a trace, with flat inputs and outputs."""

    name: str
    graph: Any
    # A tape adds outputs to the graph, which the functions made before do not have.
    output_count: int
    # The user's own function, as `tf.function` would run it.
    call: FlatCall
    # How many of the inputs are arguments. The others are captured, and the same in each call.
    argument_count: int

    @classmethod
    def of(cls, concrete: Any, atomic: Any = None) -> TracedFunction:
        atomic = atomic or concrete._inference_function
        graph, count = atomic.graph, len(atomic.function_type.flat_outputs)
        # Anything else among the captures is worked out anew for each call.
        is_fixed = all(
            type(each) is tf.__internal__.EagerTensor for each in concrete._captured_inputs
        )
        arguments = len(graph.inputs) - len(concrete._captured_inputs) * is_fixed
        return cls(
            tf.compat.as_str(atomic.name),
            graph,
            count,
            lambda inputs: list(atomic.call_flat(*inputs)),
            arguments,
        )


# Runs one eager call of a traced function, on flat inputs.
Interceptor = Callable[[TracedFunction, Role, list[tf.Tensor]], list[tf.Tensor]]


def check_hookable(function: Any) -> None:
    """Raises `AttributeError` before anything is hooked, if a name that is needed has moved."""
    if _MISSING:
        raise AttributeError(_MISSING)
    concrete = concrete_function.ConcreteFunction
    for owner, names in (
        (function, "_generate_tracing_options _call _function_cache _descriptor_cache _clone"),
        (concrete, "_call_flat _select_forward_and_backward_functions function_type"),
        (gradients_util, "PossibleTapeGradientTypes POSSIBLE_GRADIENT_TYPES_NONE"),
        (record, "could_possibly_record stop_recording"),
        (execute, "quick_execute"),
        (context.context()._thread_local_data, "op_callbacks"),
    ):
        for name in names.split():
            getattr(owner, name)


def has_python_source(function: Any) -> bool:
    """True for a `tf.function`, unless it was restored from a SavedModel."""
    return type(function) is FunctionType


def asks_for_xla(function: Any) -> bool:
    return bool(getattr(function, "_jit_compile", False))


def function_arguments(function: Any) -> dict[str, Any]:
    """What `tf.function` needs to make `function` again, without `jit_compile`."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "reduce_retracing": function._reduce_retracing,
        "experimental_autograph_options": function._experimental_autograph_options,
    }


def around_tracing(function: Any, scope: Callable[[], Any]) -> None:
    """Run each later trace of `function` inside the context manager `scope()`."""
    generate = function._generate_tracing_options

    def generate_with_scope(*args: Any, **kwargs: Any) -> Any:
        options = generate(*args, **kwargs)
        python_function = options.python_function

        def traced(*inputs: Any, **named: Any) -> Any:
            with scope():
                return python_function(*inputs, **named)

        options.python_function = tf.__internal__.decorator.make_decorator(python_function, traced)
        return options

    function._generate_tracing_options = generate_with_scope


def around_calls(function: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    function._call = wrap(function._call)


def copy_as(function: Any, make: Callable[..., Any], arguments: Callable[[], Any]) -> None:
    """Have `copy` and `pickle` call `make(*arguments())`, since the hooks cannot be copied."""
    function.__reduce_ex__ = lambda protocol: (make, arguments())


def on_each_trace(function: Any, hook: Callable[[Any], None]) -> None:
    """Give `hook` every concrete function of `function`, present and future."""
    for concrete in function._function_cache.values():
        hook(concrete)
    _on_cached(function._function_cache, hook)


def _on_cached(cache: Any, hook: Callable[[Any], None]) -> None:
    # The cache has slots, but the dict that it fills can be swapped for one that tells us.
    class Watched(type(cache._primary)):  # type: ignore[misc]
        def __setitem__(self, key: Any, concrete: Any) -> None:
            super().__setitem__(key, concrete)
            hook(concrete)

    watched = Watched()
    for key, concrete in cache._primary.items():
        super(Watched, watched).__setitem__(key, concrete)
    cache._primary = watched


def on_each_method(function: Any, hook: Callable[[Any], None]) -> None:
    """Give `hook` the copy that `function` makes for each object whose method it is."""

    class Watched(weakref.WeakKeyDictionary):  # type: ignore[type-arg]
        def __setitem__(self, instance: Any, method: Any) -> None:
            super().__setitem__(instance, method)
            hook(method)

    function._descriptor_cache = Watched()


def on_each_clone(function: Any, hook: Callable[[Any], None]) -> None:
    """Give `hook` the copy of `function` that `strategy.run` makes and calls in its place."""
    clone = function._clone

    def clone_and_tell(python_function: Any) -> Any:
        copy = clone(python_function=python_function)
        hook(copy)
        return copy

    function._clone = clone_and_tell


def on_enclosing_trace(hook: Callable[[Any], None]) -> None:
    """Give `hook` the outermost concrete function now being traced, once it is finished."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    # Replicas are traced on threads of their own, so the tracer may be on another stack.
    for top in sys._current_frames().values():
        frame: Any = top
        while frame is not None:
            if frame.f_code.co_name == "_maybe_define_function":
                names = frame.f_locals
                cache = names["tracing_options"].function_cache
                if names.get("func_graph") is graph and cache is not None:
                    if not getattr(graph, "_xla_guard_awaited", False):
                        graph._xla_guard_awaited = True
                        _on_cached(cache, _only_for(graph, hook))
                    return
            frame = frame.f_back


def _only_for(graph: Any, hook: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda concrete: hook(concrete) if concrete.graph is graph else None


def redirect_eager_calls(concrete: Any, intercept: Interceptor, role: Role = Role.WHOLE) -> None:
    """Run eager calls of `concrete`, and of its tape gradients, through `intercept`.

    The guard never changes the graph, so it saves and nests as before.
    """
    if "_call_flat" in vars(concrete):
        return
    plain_call, whole = concrete._call_flat, TracedFunction.of(concrete)
    forward_role = Role.FORWARD if role is Role.WHOLE else role
    forwards: dict[str, TracedFunction] = {}

    def call_flat(tensor_inputs: list[tf.Tensor], captured_inputs: list[tf.Tensor]) -> Any:
        if not context.executing_eagerly():
            return plain_call(tensor_inputs, captured_inputs)
        inputs = tensor_inputs + captured_inputs
        tapes = gradients_util.POSSIBLE_GRADIENT_TYPES_NONE
        if record.could_possibly_record():
            for variable in concrete.graph.variables:
                resource_variable_ops.variable_accessed(variable)
            tapes = gradients_util.PossibleTapeGradientTypes(inputs)
        if tapes == gradients_util.POSSIBLE_GRADIENT_TYPES_NONE:
            outputs = intercept(whole, role, inputs)
            _restore_handle_data(concrete.function_type, outputs)
            return concrete.function_type.pack_output(outputs)
        pair = concrete._select_forward_and_backward_functions(inputs, tapes, True)
        forward, inputs = pair.forward()
        if forward.name not in forwards:
            traced = TracedFunction.of(concrete, forward)
            # Forward-mode tangents come after the captured inputs.
            has_tangents = len(inputs) > len(tensor_inputs) + len(captured_inputs)
            forwards[forward.name] = (
                traced._replace(argument_count=len(inputs)) if has_tangents else traced
            )
        redirect_eager_calls(pair._functions._backward, intercept, Role.BACKWARD)
        with record.stop_recording():
            outputs = intercept(forwards[forward.name], forward_role, inputs)
        _restore_handle_data(forward.function_type, outputs)
        pair.record(outputs)
        return concrete.function_type.pack_output(outputs)

    concrete._call_flat = call_flat


def _restore_handle_data(function_type: Any, outputs: list[tf.Tensor]) -> None:
    for output, output_type in zip(outputs, function_type.flat_outputs, strict=False):
        if output_type.dtype._handle_data:
            handle_data_util.set_handle_data(output, output_type.dtype._handle_data.shape_inference)
