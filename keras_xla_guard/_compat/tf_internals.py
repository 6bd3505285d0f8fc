"""Every private TensorFlow name that the guard uses.

If a release has moved one of the modules, `MISSING` says which, and the guard runs plain.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

MISSING = ""
try:
    from tensorflow.core.framework import attr_value_pb2, function_pb2
    from tensorflow.python.eager import context, execute, record
    from tensorflow.python.eager.polymorphic_function import concrete_function
    from tensorflow.python.framework import config, kernels, op_callbacks, op_def_registry
    from tensorflow.python.framework.func_graph import FuncGraph
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
    from tensorflow.python.ops import (
        control_flow_util,
        gradients_util,
        handle_data_util,
        resource_variable_ops,
    )
except ImportError as error:
    MISSING = str(error)

FunctionType = type(tf.function(lambda: None))
FlatCall = Callable[[list[tf.Tensor]], list[tf.Tensor]]


# Protocol buffers and registries


def attr_value(**fields: Any) -> Any:
    return attr_value_pb2.AttrValue(**fields)


def function_def() -> Any:
    return function_pb2.FunctionDef()


def op_def(op_type: str) -> Any:
    return op_def_registry.get(op_type)


def registered_kernels(op_type: str) -> Sequence[Any]:
    return kernels.get_registered_kernels_for_op(op_type).kernel


# Graphs


def new_graph(name: str) -> Any:
    return FuncGraph(name)


def create_op(graph: Any, op_type: str, inputs: list[tf.Tensor], attrs: dict[str, Any]) -> Any:
    return graph._create_op_internal(op_type, inputs, attrs=attrs)


def called_function(graph: Any, name: str) -> tuple[Any, Any] | None:
    """The graph and the attributes of a function that `graph` calls."""
    while graph is not None:
        function = graph._get_function(name)
        if function is not None and not hasattr(function, "graph"):
            # Made by TensorFlow 1's Defun, as in `tf.nn.ctc_loss`.
            with graph.as_default():
                return function_def_to_graph(function.definition), function.definition.attr
        if function is not None:
            return function.graph, function.cached_definition.attr
        graph = getattr(graph, "outer_graph", None) if graph.building_function else None
    return None


def is_tracing_for_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def variable_shape(handle: tf.Tensor) -> tf.TensorShape:
    data = handle_data_util.get_resource_handle_data(handle)
    if data is None or not data.is_set or len(data.shape_and_type) != 1:
        return tf.TensorShape(None)
    return tf.TensorShape(data.shape_and_type[0].shape)


@contextlib.contextmanager
def watching_new_ops(callback: Callable[..., Any]) -> Iterator[None]:
    """Call `callback` for each op that this thread, or a replica thread of it, creates."""
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def is_watching_new_ops(callback: Callable[..., Any]) -> bool:
    return callback in context.context().op_callbacks


# The eager runtime


def add_function(definition: Any) -> None:
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    runtime = context.context_safe()
    if runtime is not None and runtime.has_function(name):
        runtime.remove_function(name)


def function_caller(name: str, output_count: int, optimized: bool) -> FlatCall:
    """Calls a registered function, with or without Grappler's optimisations."""
    runtime, options, encoded = context.context(), call_options(), name.encode()
    if not optimized:
        settings = tf.compat.v1.ConfigProto.FromString(options["config_proto"])
        settings.graph_options.rewrite_options.disable_meta_optimizer = True
        options["config_proto"] = settings.SerializeToString(deterministic=True)
    attrs = tuple(item for pair in options.items() for item in pair)
    return lambda inputs: execute.quick_execute(encoded, output_count, inputs, attrs, runtime) or []


def call_options() -> dict[str, Any]:
    return context.context().function_call_options.as_attrs()


def run_op(op_type: str, inputs: list[tf.Tensor], attrs: tuple[Any, ...], count: int) -> list[Any]:
    runtime = context.context()
    return execute.quick_execute(op_type.encode(), count, inputs, attrs or None, runtime) or []


def anonymous_name() -> str:
    return context.anonymous_name()


def device_scope() -> str:
    return context.context().device_name


def is_chief() -> bool:
    """True except on the other workers of a cluster. Keras steps run outside a strategy's scope."""
    runtime = None if MISSING else context.context()
    leader = getattr(runtime, "_collective_leader", None)
    own = getattr(runtime, "_collective_ops_server_def", None)
    if not leader or own is None:
        return True
    return leader == f"/job:{own.job_name}/replica:0/task:{own.task_index}"


def seed_epoch() -> object:
    """An object that `tf.random.set_seed` replaces, just as it rewinds every plain stream."""
    return getattr(context.context(), "_rng", None)


def is_deterministic() -> bool:
    return config.is_op_determinism_enabled()


def set_deterministic(enabled: bool) -> None:
    (config.enable_op_determinism if enabled else config.disable_op_determinism)()


def shape_tuple(tensor: tf.Tensor) -> tuple[int, ...]:
    return tensor._shape_tuple()


def append_to_message(error: tf.errors.OpError, text: str) -> None:
    error._message = f"{error.message}\n{text}"


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the guard's own ops from tapes and from `enable_check_numerics`."""
    state = context.context()._thread_local_data
    callbacks = list(state.op_callbacks)
    del state.op_callbacks[:]
    try:
        with record.stop_recording():
            yield
    finally:
        state.op_callbacks[:] = callbacks


# Hooks on one `tf.function` object. No class or module is patched.


def check_hookable(function: Any) -> None:
    """Raises `AttributeError` before anything is hooked, if a name that is needed has moved."""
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


def is_restored(function: Any) -> bool:
    return type(function) is not FunctionType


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


def redirect_eager_calls(
    concrete: Any, runner_for: Callable[[Any, str, int], FlatCall | None], role: str = ""
) -> None:
    """Run eager calls of `concrete`, and of its tape gradients, through `runner_for`.

    That takes the graph, its role and the number of outputs, to which a tape's gradient adds. A
    runner of None means plain. The guard never changes the graph, so it saves and nests as before.
    """
    if "_call_flat" in vars(concrete):
        return
    plain_call = concrete._call_flat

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
            run = runner_for(concrete.graph, role, len(concrete.function_type.flat_outputs))
            if run is None:
                return plain_call(tensor_inputs, captured_inputs)
            outputs = run(inputs)
            _restore_handle_data(concrete.function_type, outputs)
            return concrete.function_type.pack_output(outputs)
        pair = concrete._select_forward_and_backward_functions(inputs, tapes, True)
        forward, inputs = pair.forward()
        run = runner_for(forward.graph, role or "forward", len(forward.function_type.flat_outputs))
        if run is None:
            return plain_call(tensor_inputs, captured_inputs)
        redirect_eager_calls(pair._functions._backward, runner_for, "backward")
        with record.stop_recording():
            outputs = run(inputs)
        _restore_handle_data(forward.function_type, outputs)
        pair.record(outputs)
        return concrete.function_type.pack_output(outputs)

    concrete._call_flat = call_flat


def _restore_handle_data(function_type: Any, outputs: list[tf.Tensor]) -> None:
    for output, output_type in zip(outputs, function_type.flat_outputs, strict=False):
        if output_type.dtype._handle_data:
            handle_data_util.set_handle_data(output, output_type.dtype._handle_data.shape_inference)
