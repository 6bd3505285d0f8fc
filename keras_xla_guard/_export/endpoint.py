"""The function that is exported: what it takes, and the batches for which it is verified."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import function_hooks, keras_adapters, keras_internals
from keras_xla_guard._explain.batches import as_tensors
from keras_xla_guard._explain.steps import TracedStep, trace_call


@dataclasses.dataclass(frozen=True)
class Endpoint:
    call: Callable[..., Any]
    examples: tuple[Any, ...]
    # A spec for each example, if the target states what it takes.
    declared: tuple[Any, ...] | None
    autograph: bool = True

    def trace(self, signature: Sequence[Any], examples: tuple[Any, ...]) -> TracedStep:
        function = tf.function(self.call, input_signature=signature, autograph=self.autograph)
        return trace_call(function, examples)

    def trace_for_any_shape(self) -> tuple[Sequence[Any], TracedStep]:
        """With the widest signature that the target can be traced with."""
        *wider, narrowest = self._signatures()
        for signature in wider:
            try:
                return signature, self.trace(signature, self.examples)
            except Exception:
                continue  # It needs one of the sizes that were left open.
        return narrowest, self.trace(narrowest, self.examples)

    def _signatures(self) -> Iterator[Sequence[Any]]:
        exact = self.declared or tf.nest.map_structure(tf.type_spec_from_value, self.examples)
        if len(exact) == 1 and isinstance(exact[0], Mapping):
            exact = (_named_by_keys(exact[0]),)
        batch_only = slice(1)
        for axes in [batch_only] if self.declared else [slice(None), slice(-1), batch_only]:
            yield tf.nest.map_structure(functools.partial(_opened, axes), exact)
        yield exact

    def with_batch_size(self, size: int) -> tuple[Any, ...]:
        """The examples, with their rows repeated or cut."""
        batched = [each for each in tf.nest.flatten(self.examples) if each.shape.rank]
        if not batched or not batched[0].shape[0]:
            raise ValueError("`batch_sizes` needs an example with at least one row.")
        rows = batched[0].shape[0]

        def resized(tensor: Any) -> Any:
            if isinstance(tensor, tf.SparseTensor):
                return tf.sparse.from_dense(resized(tf.sparse.to_dense(tensor)))
            has_rows = tensor.shape.rank and tensor.shape[0] == rows
            return tf.gather(tensor, tf.range(size) % rows) if has_rows else tensor

        return tf.nest.map_structure(resized, self.examples)


def _named_by_keys(specs: Any) -> Any:
    """A request then has the dict's own keys, such as a tokenizer's, without a prefix."""
    return {
        key: tf.TensorSpec(spec.shape, spec.dtype, spec.name or re.sub(r"\W", "_", str(key)))
        if isinstance(spec, tf.TensorSpec)
        else spec
        for key, spec in specs.items()
    }


def _opened(axes: slice, spec: Any) -> Any:
    if not spec.shape.rank:
        return spec
    shape = spec.shape.as_list()
    shape[axes] = [None] * len(shape[axes])
    shape[0] = None
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(shape, spec.dtype)
    return tf.TensorSpec(shape, spec.dtype, spec.name)


def exact_signature(signature: Sequence[Any], examples: tuple[Any, ...]) -> Sequence[Any]:
    """A ragged or sparse input keeps its spec, since its parts' shapes do not tell its own."""

    def exact(spec: Any, example: Any) -> Any:
        if not spec.is_compatible_with(tf.type_spec_from_value(example)):
            raise ValueError(f"An input of shape {example.shape} does not fit {spec}.")
        is_dense = isinstance(spec, tf.TensorSpec)
        return tf.TensorSpec(example.shape, spec.dtype, spec.name) if is_dense else spec

    return tf.nest.map_structure(exact, tuple(signature), examples, check_types=False)


def of_model(model: Any, inputs: tuple[Any, ...]) -> Endpoint:
    floatx = keras_adapters.adapter_for(model).api.backend.floatx()
    example = as_tensors(inputs[0] if len(inputs) == 1 else list(inputs), floatx)
    if not model.built:
        model(example, training=False)
    declared = keras_internals.declared_inputs(model)
    if declared is not None:
        example = _conformed(example, declared)

    def serve(inputs: Any) -> Any:
        return _with_plain_dicts(model(inputs, training=False))

    return Endpoint(serve, (example,), None if declared is None else (declared,))


def of_function(function: Any, inputs: tuple[Any, ...], tracing: dict[str, Any]) -> Endpoint:
    """`tracing` holds arguments of `tf.function`."""
    if function_hooks.has_python_source(function):
        tracing = {**function_hooks.function_arguments(function), **tracing}
        function = function.python_function
    declared = tracing.get("input_signature")
    examples = tuple(_as_function_takes_it(each) for each in inputs)
    if declared is not None:
        declared = tuple(declared)
        examples = _conformed(examples, declared)

    # The signature's inputs are named after the function's parameters.
    @functools.wraps(function, updated=())
    def serve(*args: Any, **kwargs: Any) -> Any:
        return _with_plain_dicts(function(*args, **kwargs))

    return Endpoint(serve, examples, declared, tracing.get("autograph", True))


def _as_function_takes_it(value: Any) -> Any:
    """Python's numbers become 32-bit tensors, as they would in an op."""
    leaves = tf.nest.flatten(value)
    is_literal = not isinstance(value, Mapping | tuple) and not any(
        hasattr(each, "shape") for each in leaves
    )
    return tf.constant(value) if is_literal else as_tensors(value)


def _conformed(examples: Any, declared: Any) -> Any:
    """Nested and typed as declared, as far as Keras too would see to that."""
    if isinstance(declared, Mapping) and isinstance(examples, Mapping):
        examples = {name: examples[name] for name in declared if name in examples}
    specs = tf.nest.flatten(declared)
    if isinstance(examples, Mapping) and not isinstance(declared, Mapping):
        examples = [examples[s.name] for s in specs if getattr(s, "name", None) in examples]
    tensors = tf.nest.flatten(examples)
    if len(tensors) != len(specs):
        raise ValueError(
            f"The target takes {len(specs)} inputs, and the examples fill {len(tensors)} of them. "
            f"It takes: {declared}"
        )

    def conformed(tensor: Any, spec: Any) -> Any:
        if spec.shape.rank == tensor.shape.rank + 1 and spec.shape[-1] == 1:
            tensor = tensor[..., None]
        return tensor if tf.string in (tensor.dtype, spec.dtype) else tf.cast(tensor, spec.dtype)

    return tf.nest.pack_sequence_as(declared, list(map(conformed, tensors, specs)))


def _with_plain_dicts(outputs: Any) -> Any:
    """A library's own result classes could not be loaded without it."""
    if isinstance(outputs, Mapping):
        return {k: _with_plain_dicts(each) for k, each in outputs.items() if each is not None}
    return outputs
