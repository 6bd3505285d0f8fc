"""The function that is exported: what it takes, and the batches for which it is verified.

Python code that reads an open size gets None, and may then compute something else. So a size is
open only where the target or the caller has declared it so. Any other is fixed at the example's.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import function_hooks, keras_adapters, keras_internals
from keras_xla_guard._explain.batches import as_tensors
from keras_xla_guard._explain.steps import TracedStep, trace_call
from keras_xla_guard._export import specs

# A spec, or a nest of them, for each argument.
InputSignature = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Endpoint:
    call: Callable[..., Any]
    examples: tuple[Any, ...]
    # Widest first. The target may need a size that one of them leaves open.
    signatures: Sequence[InputSignature]
    autograph: bool = True
    has_made_up_examples: bool = False

    def trace(self) -> tuple[InputSignature, TracedStep]:
        """With the widest signature that the target can be traced with."""
        *wider, narrowest = self.signatures
        for signature in wider:
            try:
                return self._trace(signature)
            except Exception:
                continue  # It needs one of the sizes that were left open.
        return self._trace(narrowest)

    def _trace(self, signature: InputSignature) -> tuple[InputSignature, TracedStep]:
        if len(signature) == 1 and isinstance(signature[0], Mapping):
            signature = (_named_by_keys(signature[0]),)
        exact_signature(signature, self.examples)
        function = tf.function(self.call, input_signature=signature, autograph=self.autograph)
        return signature, trace_call(function, self.examples)

    def for_any_batch_size(self) -> Endpoint:
        """For a caller who has named batch sizes, and so declared the first axis open."""
        signatures = [_with_open_batch(each, self.examples) for each in self.signatures]
        return dataclasses.replace(self, signatures=signatures)

    def with_batch_size(self, size: int) -> tuple[Any, ...]:
        """The examples, with their rows repeated or cut."""
        rows = _rows(self.examples)
        if not rows:
            raise ValueError("`batch_sizes` needs an example with at least one row.")

        def resized(tensor: Any) -> Any:
            if isinstance(tensor, tf.SparseTensor):
                return tf.sparse.from_dense(resized(tf.sparse.to_dense(tensor)))
            return tf.gather(tensor, tf.range(size) % rows) if _has_rows(tensor, rows) else tensor

        return tf.nest.map_structure(resized, self.examples)


def _rows(examples: Any) -> int | None:
    """The batch size, which is the first axis of the first input that has one."""
    return next((each.shape[0] for each in tf.nest.flatten(examples) if each.shape.rank), None)


def _has_rows(tensor: Any, rows: int | None) -> bool:
    return bool(tensor.shape.rank) and tensor.shape[0] == rows


def _with_open_batch(signature: InputSignature, examples: tuple[Any, ...]) -> InputSignature:
    rows = _rows(examples)
    return _map(lambda s, x: specs.opened(s) if _has_rows(x, rows) else s, signature, examples)


def _map(function: Callable[..., Any], *nests: Any) -> Any:
    return tf.nest.map_structure(function, *nests, check_types=False)


def _named_by_keys(by_key: Any) -> Any:
    """A request then has the dict's own keys, such as a tokenizer's, without a prefix."""
    return {
        key: tf.TensorSpec(spec.shape, spec.dtype, spec.name or re.sub(r"\W", "_", str(key)))
        if isinstance(spec, tf.TensorSpec)
        else spec
        for key, spec in by_key.items()
    }


def exact_signature(signature: InputSignature, examples: tuple[Any, ...]) -> InputSignature:
    """A ragged or sparse input keeps its spec, since its parts' shapes do not tell its own."""

    def exact(spec: Any, example: Any) -> Any:
        if not spec.is_compatible_with(tf.type_spec_from_value(example)):
            raise ValueError(f"An input of shape {example.shape} does not fit {spec}.")
        is_dense = isinstance(spec, tf.TensorSpec)
        return tf.TensorSpec(example.shape, spec.dtype, spec.name) if is_dense else spec

    return _map(exact, signature, examples)


def of_model(model: Any, inputs: tuple[Any, ...], signature: Any) -> Endpoint:
    """`signature` is the caller's `input_signature`, or None."""
    floatx = keras_adapters.adapter_for(model).api.backend.floatx()
    stated = None if signature is None else specs.checked_signature(signature)
    convert = functools.partial(as_tensors, floatx=floatx)
    given = specs.around_specs(convert, _as_one_argument(inputs or stated or ()))
    if not model.built:
        model(_endpoint(model, (given,), None).examples[0], training=False)
    declared = keras_internals.declared_inputs(model)
    if stated is not None:
        own, declared = declared, _as_one_argument(stated)
        if own is not None:
            declared = _conformed(declared, own)

    def serve(inputs: Any) -> Any:
        return _with_plain_dicts(model(inputs, training=False))

    if declared is not None:
        given = _conformed(given, declared)
    endpoint = _endpoint(serve, (given,), None if declared is None else (declared,))
    if stated is not None:
        return endpoint
    (narrowest,) = endpoint.signatures
    wider = [narrowest]
    if any(each.__name__ == "TFPreTrainedModel" for each in type(model).__mro__):
        wider.insert(0, (_as_hugging_face_declares(model, narrowest[0]),))
    # A model's batch size counts as declared, unless the caller's own spec fixes it.
    wider = [_with_open_batch(each, endpoint.examples) for each in wider]
    wider = [_map(_unless_a_spec_is_given, (given,), narrowest, each) for each in wider]
    return dataclasses.replace(endpoint, signatures=[*wider, narrowest])


def _unless_a_spec_is_given(given: Any, narrow: Any, wide: Any) -> Any:
    return narrow if specs.is_spec(given) else wide


def _as_one_argument(inputs: tuple[Any, ...]) -> Any:
    return inputs[0] if len(inputs) == 1 else list(inputs)


def _as_hugging_face_declares(model: Any, exact: Any) -> Any:
    """The shapes of the model's `input_signature`, for those inputs that the example has.

    The types stay the example's, since a tokenizer gives wider ones than the model declares.
    """
    declared = model.input_signature

    def widened(name: str, spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or name not in declared:
            return spec
        shape = declared[name].shape
        fits = shape.is_compatible_with(spec.shape)
        return tf.TensorSpec(shape, spec.dtype, spec.name) if fits else spec

    if isinstance(exact, Mapping):
        return {name: widened(name, spec) for name, spec in exact.items()}
    return widened(model.main_input_name, exact)


def of_function(function: Any, inputs: tuple[Any, ...], tracing: dict[str, Any]) -> Endpoint:
    """`tracing` holds arguments of `tf.function`."""
    if function_hooks.has_python_source(function):
        tracing = {**function_hooks.function_arguments(function), **tracing}
        function = function.python_function
    declared = tracing.get("input_signature")
    declared = _own_signature(function) if declared is None else specs.checked_signature(declared)
    given = tuple(specs.around_specs(_as_function_takes_it, each) for each in inputs)

    # The signature's inputs are named after the function's parameters.
    @functools.wraps(function, updated=())
    def serve(*args: Any, **kwargs: Any) -> Any:
        return _with_plain_dicts(function(*args, **kwargs))

    if declared is not None:
        given = _conformed(given or declared, declared)
    endpoint = _endpoint(serve, given, declared)
    signatures = list(endpoint.signatures)
    if declared is None and tracing.get("reduce_retracing"):
        (narrowest,) = signatures
        for axes in (slice(1), slice(-1), slice(None)):
            wide = _map(functools.partial(specs.opened, axes=axes), narrowest)
            signatures.insert(0, _map(_unless_a_spec_is_given, given, narrowest, wide))
    autograph = tracing.get("autograph", True)
    return dataclasses.replace(endpoint, signatures=signatures, autograph=autograph)


def _own_signature(function: Any) -> InputSignature | None:
    """That of a function which is traced already: a concrete one, or one of a SavedModel."""
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        positional, _ = function.structured_input_signature or ((), {})
    elif isinstance(function, function_hooks.FunctionType):
        positional = function.input_signature or ()
    else:
        return None
    if positional and all(map(specs.is_spec, tf.nest.flatten(positional))):
        return tuple(positional)
    return None


def _endpoint(
    serve: Callable[..., Any], given: tuple[Any, ...], declared: InputSignature | None
) -> Endpoint:
    """An input takes the spec in `given`, or else that in `declared`, or else its example's."""
    # An open first axis has the batch size of the real examples, if there are any.
    rows = _rows([each for each in tf.nest.flatten(given) if not specs.is_spec(each)])
    example_for = functools.partial(specs.example_for, rows=rows)
    if declared is None:
        examples = _map(example_for, given)
        declared = _map(tf.type_spec_from_value, examples)
    else:
        examples = _map(example_for, given, declared)
    signature = _map(lambda each, own: each if specs.is_spec(each) else own, given, declared)
    return Endpoint(serve, examples, [signature], has_made_up_examples=specs.holds_a_spec(given))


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
    wanted = tf.nest.flatten(declared)
    if isinstance(examples, Mapping) and not isinstance(declared, Mapping):
        examples = [examples[s.name] for s in wanted if getattr(s, "name", None) in examples]
    tensors = tf.nest.flatten(examples)
    if len(tensors) != len(wanted):
        raise ValueError(
            f"The target takes {len(wanted)} inputs, and the examples fill {len(tensors)} of them. "
            f"It takes: {declared}"
        )

    def conformed(tensor: Any, spec: Any) -> Any:
        if specs.is_spec(tensor):
            return specs.fitted(tensor, spec)
        if spec.shape.rank == tensor.shape.rank + 1 and spec.shape[-1] == 1:
            tensor = tensor[..., None]
        return tensor if tf.string in (tensor.dtype, spec.dtype) else tf.cast(tensor, spec.dtype)

    return tf.nest.pack_sequence_as(declared, list(map(conformed, tensors, wanted)))


def _with_plain_dicts(outputs: Any) -> Any:
    """A library's own result classes could not be loaded without it."""
    if isinstance(outputs, Mapping):
        return {k: _with_plain_dicts(each) for k, each in outputs.items() if each is not None}
    return outputs
