"""A graph as a function: written first, and registered later."""

import pytest
import tensorflow as tf
from drawing import draw
from support import assert_close

from keras_xla_guard._graph.definition import Form, define
from keras_xla_guard._graph.function import Function

pytestmark = pytest.mark.core


def compiled(*lines, setting=""):
    return define(draw(*lines, results=lines[-1][0]).graph, "test", Form.COMPILED, setting)


def test_compiled_code_is_named_by_what_it_computes():
    name = compiled("a = Sin x", "b = Cos a").name
    assert compiled("p = Sin x", "q = Cos p").name == name
    assert compiled("a = Cos x", "b = Sin a").name != name
    assert compiled("a = Sin x", "b = Cos a", setting="deterministic").name != name


def test_a_function_outlives_its_twin():
    first, second = (Function(compiled("a = Sin x")) for _ in range(2))
    del first
    assert_close(second([tf.ones(3), tf.Variable(tf.ones(3)).handle]), [tf.sin(tf.ones(3))])
