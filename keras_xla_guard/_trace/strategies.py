"""Notes, while a function is traced, which `tf.distribute` strategies it enters."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import tf_internals

# By the time that a trace runs, the scope of `strategy.run` has been left.
_entered: weakref.WeakKeyDictionary[Any, set[type]] = weakref.WeakKeyDictionary()


def note_strategy(graph: Any) -> None:
    if tf.distribute.has_strategy():
        kind = type(tf.distribute.get_strategy())
        for each in tf_internals.enclosing_graphs(graph):
            _entered.setdefault(each, set()).add(kind)


def strategies_of(graph: Any) -> set[type]:
    return _entered.get(graph, set())
