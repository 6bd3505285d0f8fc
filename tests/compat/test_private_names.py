"""Private names of TensorFlow and Keras stand in `_compat` alone, and are where it expects them."""

import ast
import pathlib
import re
import traceback

import keras
import pytest
import tensorflow as tf
from support import normal, small_model

import keras_xla_guard
from keras_xla_guard._compat import (
    attributes,
    dry_calls,
    function_hooks,
    keras_internals,
    keras_loops,
    tf_internals,
    xla_ops,
)

pytestmark = pytest.mark.core
PACKAGE = pathlib.Path(keras_xla_guard.__file__).parent
PRIVATE_MODULES = re.compile(r"tensorflow\.(python|core|compiler)|keras\.src")
UNDOCUMENTED = {
    "__internal__",
    "f_locals",
    "f_back",
    "__closure__",
    "outer_graph",
    "autograph_info__",
}
# Those of Python's own library, and this package's.
ALLOWED = re.compile(
    r"_(replace|asdict|exit|_cxa_atexit|cache\..*|xla_guard\w*|entry\..*|report\..*|cli|grad|)$|__\w+__$"
)


def private_names(tree):
    own = {n.name for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    attributes = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute)]
    own |= {n.attr for n in attributes if getattr(n.value, "id", "") == "self"}
    suffixes = {part for n in ast.walk(tree) if isinstance(n, ast.JoinedStr) for part in n.values}
    for node in set(ast.walk(tree)) - suffixes:
        if isinstance(node, ast.Attribute):
            is_foreign = (
                getattr(node.value, "id", "") not in ("self", "cls") and node.attr not in own
            )
            is_private = is_foreign and node.attr.startswith("_") and not ALLOWED.match(node.attr)
            if is_private or node.attr in UNDOCUMENTED:
                yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_private = re.fullmatch(r"_[A-Za-z]\w*", node.value) and not ALLOWED.match(node.value)
            if is_private or node.value in UNDOCUMENTED:
                yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from PRIVATE_MODULES.findall(ast.unparse(node))


def test_no_other_package_uses_a_private_name():
    # The fault barrier reads Python's own frames.
    files = [
        each for each in PACKAGE.rglob("*.py") if {"_compat", "_faults.py"}.isdisjoint(each.parts)
    ]
    found = {
        (each.name, name) for each in files for name in private_names(ast.parse(each.read_text()))
    }
    assert files
    assert not found


def test_the_hooks_find_their_places():
    assert not tf_internals.MISSING
    function = tf.function(lambda x: x * 2, jit_compile=True)
    function_hooks.check_hookable(function)
    traced = function_hooks.TracedFunction.of(function.get_concrete_function(tf.ones(2)))
    assert function_hooks.asks_for_xla(function) and not function_hooks.asks_for_xla(
        tf.function(abs)
    )
    assert (traced.argument_count, traced.output_count) == (1, 1)
    assert traced.call([tf.ones(2)])[0].numpy().tolist() == [2, 2]


def test_handles_tell_their_variable_its_shape_and_its_type():
    first, second = tf.Variable([1.0]), tf.Variable([1.0])
    identity = tf_internals.resource_identity
    assert identity(first.handle) == identity(tf.identity(first.handle)) != identity(second.handle)
    assert dry_calls.variable_spec(first.handle) == tf.TensorSpec([1])
    assert tf_internals.variable_shape(
        tf.function(lambda: first + 1).get_concrete_function().inputs[0]
    ) == [1]


def test_tensorflow_still_writes_the_attributes_that_the_guard_reads():
    weight, inner = tf.Variable(1.0), tf.function(tf.sin, jit_compile=True)

    def step(x):
        with tf.GradientTape() as tape:
            y = tf.cond(x > 0, lambda: inner(x) * weight, lambda: x)
        with tf.compat.v1.colocate_with(y):
            return tf.exp(y), tape.gradient(y, weight)

    text = str(tf.function(step).get_concrete_function(tf.ones([])).graph.as_graph_def())
    names = ["MUST_COMPILE", "OUTPUT_SHAPES", "READ_ONLY_INPUTS", "COLOCATION", "FORWARD_FUNCTION"]
    assert [name for name in names if f'"{getattr(attributes, name)}"' not in text] == []
    assert tf_internals.op_def(attributes.ARGUMENT_OP) is not None


def test_functions_and_classes_keep_their_names(tmp_path):
    repeat = tf.function(lambda x: tf.repeat(x, [1, 2], 0)).get_concrete_function(tf.ones(2))
    frames = {frame.name for op in repeat.graph.get_operations() for frame in op.traceback}
    assert tf_internals.REPEAT_FUNCTION in frames
    for strategy in (type(tf.distribute.get_strategy()), tf.distribute.MultiWorkerMirroredStrategy):
        assert strategy.__name__ in tf_internals.KNOWN_STRATEGIES
    module = tf.Module()
    module.f = tf.function(tf.sin, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).f.__name__ == tf_internals.RESTORED_FUNCTION


def test_xlas_own_ops():
    @tf.function(jit_compile=True)
    def shuffle(x):
        window = xla_ops.barrier(xla_ops.dynamic_slice(x, [1], [1]))
        return xla_ops.pad(xla_ops.dynamic_update_slice(x, window, [0]), 0.0, [1], [0], [0])

    assert shuffle(tf.constant([1.0, 2.0])).numpy().tolist() == [0, 2, 2]


def test_what_is_read_from_keras_frames():
    seen = {}

    class Spy(keras.layers.Layer):
        def call(self, x):
            seen["layers"] = [each.name for each in keras_internals.layers_being_called()]
            seen["trainer"] = any(
                keras_internals.is_trainer_file(f.filename) for f in traceback.extract_stack()
            )
            return x

    model = small_model(Spy(name="spy"))
    model.fit(normal(8, 4), normal(8, 1), 2, verbose=0)
    assert seen == {"layers": [model.name, "spy"], "trainer": True}
    assert keras_loops.body_of(keras.Model.fit).__name__ == "fit"
    assert keras_internals.tf_functions_in(model.train_function)
    assert "spy" in keras_internals.layer_names(model)
