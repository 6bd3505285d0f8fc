"""How a model's `train_function`, `test_function` or `predict_function` gets its batch.

It is passed an iterator, which it reads inside its graph. From Keras 3.16 on it reads the iterator
first, so the graph sees the batch's exact shapes. `predict` of Keras 3 passes the batch in a list.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import function_hooks, keras_adapters, keras_internals, tf_internals


class StepFunction:
    """Keras's own `function` for the steps of one `mode`: "train", "test" or "predict"."""

    def __init__(self, model: Any, mode: str, function: Any) -> None:
        self.function, self._is_keras_2 = function, keras_adapters.is_of_keras_2(model)
        self._tf_functions = keras_internals.tf_functions_in(function)
        self.takes_a_list = mode == "predict" and not self._is_keras_2
        self.fetches_in_graph = self._is_keras_2 or not (
            self.takes_a_list or keras_adapters.IS_KERAS_3_16_OR_LATER
        )

    def shares_traces(self) -> bool:
        """Whether `taking_one_batch` finds the traces that the function has, and so need not run
        the step's Python again. Those of a training step are in a second, inner `tf.function`.
        """
        if self._is_keras_2:
            return False
        return not self.fetches_in_graph or len(self._tf_functions) > 1

    def traced_iterators(self) -> list[tf.data.IteratorSpec]:
        """The iterators that the function has a trace for."""
        found = self._tf_functions
        specs = (spec for each in found for spec in function_hooks.first_arguments(each))
        return [each for each in specs if type(each) is tf.data.IteratorSpec]

    def taking_one_batch(self, iterator_spec: tf.data.IteratorSpec) -> Any:
        """A `tf.function` that makes one step, and is traced for the shapes that Keras's is."""
        if self.takes_a_list:
            return self._tf_functions[0]
        if not self.fetches_in_graph:
            return next(each for each in self._tf_functions if each.__name__ == "one_step_on_data")
        is_traced = isinstance(self.function, function_hooks.FunctionType)
        step = self.function.python_function if is_traced else self.function

        def one_step_on_batch(batch: Any) -> Any:
            return tf_internals.converted_by_autograph(step)(iter([batch]))

        tf_internals.hide_from_autograph(one_step_on_batch)
        (element_spec,) = iterator_spec._serialize()
        signature = [tf.nest.map_structure(tf_internals.spec_or_none, element_spec)]
        return tf.function(one_step_on_batch, input_signature=signature, autograph=is_traced)

    def call_on_batch(self, batch: Any) -> Any:
        """Runs one step by Keras's own function alone."""
        if self.takes_a_list:
            return self.function([batch])
        return self.function(iter(tf.data.Dataset.from_tensors(batch)))
