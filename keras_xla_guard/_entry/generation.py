"""Guards a Hugging Face model's `generate`, so that each call returns what the eager call does.

Under a trace, transformers takes other branches: it keeps a cache of fixed length, collects no
scores, and does not cut the result where the search has ended. So a call is traced only if its
model, inputs and options are all listed here. tests/ecosystem compares each with the eager call.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._call_keys import LITERALS
from keras_xla_guard._compat import hugging_face, keras_calls, tf_internals
from keras_xla_guard._entry import direct_calls, functions
from keras_xla_guard._entry.kept_traces import MOST_TRACES, KeptTraces
from keras_xla_guard._entry.prompts import Prompts
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.report import StrictModeError
from keras_xla_guard._schedule.direct_calls import EagerCalls

# Other models may take a token's position from the cache's length, which a trace has padded.
TRACED_MODELS = frozenset(
    """TFBartForConditionalGeneration TFBlenderbotForConditionalGeneration
    TFBlenderbotSmallForConditionalGeneration TFCTRLLMHeadModel TFGPT2LMHeadModel TFGPTJForCausalLM
    TFMBartForConditionalGeneration TFMarianMTModel TFOPTForCausalLM
    TFPegasusForConditionalGeneration TFT5ForConditionalGeneration TFXGLMForCausalLM""".split()
)
# Any other option must have the default of transformers. `bad_words_ids` is not here because it
# is traced as loops over sizes that depend on the data, which XLA cannot take.
TRACED_OPTIONS = frozenset(
    """begin_suppress_tokens bos_token_id decoder_start_token_id do_sample
    early_stopping eos_token_id forced_bos_token_id forced_decoder_ids forced_eos_token_id
    length_penalty max_length max_new_tokens min_length num_beams num_return_sequences pad_token_id
    penalty_alpha repetition_penalty return_dict_in_generate suppress_tokens temperature top_k
    top_p""".split()
)
_INPUTS = ("inputs", "input_ids", "attention_mask")
_OLDEST_TRANSFORMERS = (4, 38)
_MIXIN = "TFGenerationMixin"
_TOO_MANY_KINDS = (
    f"The calls have had more than {MOST_TRACES} sets of options and shapes of prompt. A further "
    "one is traced only if it keeps coming back."
)


class _NeedsEagerCall(Exception):
    """The call is not known to give the same when traced. The message says why."""


def is_eager_generate(target: Any) -> bool:
    """Whether `target` is the `generate` method of a Hugging Face model."""
    if not inspect.ismethod(target) or getattr(target, "__name__", "") != "generate":
        return False
    return any(each.__name__ == _MIXIN for each in type(target.__self__).__mro__)


def function_of(target: Any) -> Any:
    """The guarded `tf.function` inside a guarded `generate`. Any other target is returned as is."""
    return target.function if isinstance(target, GuardedGenerate) else target


class GuardedGenerate:
    """Takes the arguments of `model.generate`, and returns what its eager call would."""

    def __init__(self, method: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, method, updated=())
        self._method = method
        # It holds the guard, and is never traced itself.
        self.function = functions.guard_function(generate, options, {})
        self._guard: Any = functions.guard_of(self.function)
        self._traces = KeptTraces(len(keras_calls.layers_of(method.__self__)))  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        eager_call = functools.partial(self._method, *args, **kwargs)
        if self._guard.options.is_off or tf.config.functions_run_eagerly():
            return eager_call()
        if not tf.executing_eagerly():
            # The script has asked for the traced form, and would get it without the guard too.
            return self._new_function()(lambda: self._method(*args, **kwargs))
        failed_kind = None
        try:
            request = _read_request(self._method, args, kwargs)
            if (trace := self._trace_for(request)) is not None:
                failed_kind = request.kind()
                return _run_traced(trace, request)
            eager = self._traces.eager_kind(request.kind())
            eager_call = functools.partial(direct_calls.counted, eager_call, eager.calls)
            reason = eager.failure or ("" if self._traces.has_room_for(eager) else _TOO_MANY_KINDS)
        except StrictModeError:
            raise
        except _NeedsEagerCall as refusal:
            reason = str(refusal)
        except Exception as error:
            reason = f"`generate` raises {type(error).__name__} with these arguments when traced."
        # A traced call changes nothing, so it can be made again. If the arguments are at fault,
        # this raises the user's own error, and there is nothing to say or to remember.
        result = eager_call()
        if failed_kind is not None:
            self._traces.note_failure(failed_kind, reason)
        if reason:
            self._guard.note(Finding("generate-eager", detail=reason))
        return result

    def _trace_for(self, request: _Request) -> Any:
        """None if this kind of call stays eager, for now or for good."""
        kind = request.kind()
        if (trace := self._traces.trace_of(kind)) is not None:
            return trace
        eager = self._traces.eager_kind(kind)
        if eager.failure or not (self._traces.has_room_for(eager) and self._is_earned(eager.calls)):
            return None
        call = _TracedCall(self._method, copy.deepcopy(request.settings))
        return self._traces.add(kind, lambda: functools.partial(self._new_function(), call))

    def _is_earned(self, calls: EagerCalls) -> bool:
        options = self._guard.options
        return options.mode != "auto" or direct_calls.has_earned_a_trace(calls, options)

    def _new_function(self) -> Any:
        """A `tf.function` never lets go of a trace, so each trace has one to itself."""
        function = tf.function(generate)
        functions.attach(function, self._guard)
        return function


def generate(call: Callable[..., Any], *arguments: Any) -> Any:
    """What is traced. The report takes its name."""
    return call(*arguments)


def _run_traced(trace: Callable[..., Any], request: _Request) -> Any:
    # Each call has its own variable, so that threads do not share one. It is 64 bits wide
    # because TensorFlow keeps int32 variables off the GPU.
    length = tf.Variable(0, dtype=tf.int64, trainable=False)
    with _without_false_padding_warning(request):
        result = trace(request.tensors, length)
    return _cut_to_length(result, request.start, int(length.numpy()))


@dataclasses.dataclass(frozen=True)
class _Request:
    """One call of `generate` that may be traced."""

    # The prompt is padded, which puts `start` columns ahead of the true ones in the result.
    tensors: dict[str, tf.Tensor]
    start: int
    # The other arguments, which a trace holds as constants.
    settings: dict[str, Any]
    # The value of every option, from wherever it comes.
    options: dict[str, Any]
    # All that a trace depends on, apart from the types of `tensors`.
    key: Hashable

    def kind(self) -> Hashable:
        types = [(name, each.dtype, tuple(each.shape)) for name, each in self.tensors.items()]
        return self.key, *types


class _TracedCall:
    """`generate` with one set of options. It leaves the length of the eager result in `length`."""

    def __init__(self, method: Callable[..., Any], settings: dict[str, Any]) -> None:
        self._method, self._settings = method, settings

    def __call__(self, tensors: dict[str, tf.Tensor], length: tf.Variable) -> Any:
        # Beam search may go on after its best sequence has ended, so the tokens do not tell
        # where the eager call would cut them. A logits processor is told the length at each step.
        def note_length(input_ids: tf.Tensor, scores: tf.Tensor, cur_len: Any) -> tf.Tensor:
            length.assign(tf.cast(cur_len + 1, length.dtype))
            return scores

        return self._method(**tensors, **self._settings, logits_processor=[note_length])


def _cut_to_length(result: Any, start: int, length: int) -> Any:
    if tf.is_tensor(result):
        return result[:, start:length]
    fields, unused = dict(result), result["sequences"].shape[1] - length
    for name in fields.keys() & {"sequences", "beam_indices"}:
        fields[name] = fields[name][:, start : fields[name].shape[1] - unused]
    return type(result)(**fields)


def _read_request(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Request:
    model = method.__self__
    _check_model(model)
    given = inspect.signature(method).bind(*args, **kwargs).arguments
    given.update(given.pop("kwargs", {}))
    if given.pop("logits_processor", None):
        raise _NeedsEagerCall("A `logits_processor` is Python code, which may keep state.")
    inputs, seed = {name: given.pop(name, None) for name in _INPUTS}, given.pop("seed", None)
    config = given.pop("generation_config", None)
    options = _resolve_options(model, config, given)
    tensors = _input_tensors(model, inputs, options)
    if options["do_sample"]:
        _check_sampling(options, seed)
        if seed is not None:
            tensors["seed"] = tf.convert_to_tensor(seed, dtype_hint=tf.int64)
    # A trace keeps the weights that it has met, and `resize_token_embeddings` makes new ones.
    weights = tuple(id(each.handle) for each in model.weights)
    described = repr([sorted(options.items()), vars(model.generation_config), vars(model.config)])
    tensors, start = Prompts(model, options).padded(tensors)
    settings = {**given, "generation_config": config}
    return _Request(tensors, start, settings, options, (described, weights))


def _check_model(model: Any) -> None:
    kind, version = type(model), importlib.import_module("transformers").__version__
    if kind.__name__ not in TRACED_MODELS or not kind.__module__.startswith("transformers."):
        raise _NeedsEagerCall(f"{kind.__name__} is not known to generate the same when traced.")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        raise _NeedsEagerCall(f"transformers {version} is older than those that the guard knows.")
    mixin = next(each for each in kind.__mro__ if each.__name__ == _MIXIN)
    # `model.generate = guard(model.generate)` replaces that one method, and is harmless.
    for name in sorted({"call", *vars(mixin)}.intersection(vars(model)) - {"generate"}):
        if callable(own := vars(model)[name]) and not getattr(own, "is_guards", False):
            raise _NeedsEagerCall(f"The model's `{name}` has been replaced.")
    if not model.built:
        raise _NeedsEagerCall("The model was not built yet. Later calls can be compiled.")
    if model.compute_dtype != "float32":
        raise _NeedsEagerCall(f"In {model.compute_dtype}, rounding often picks another token.")
    if tf.distribute.has_strategy():
        raise _NeedsEagerCall("It is called in the scope of a distribution strategy.")


def _resolve_options(model: Any, config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The value of each option: that of the call, or else of `config`, or else of the model."""
    config_type = importlib.import_module("transformers").GenerationConfig
    own = model.generation_config
    if (
        config is None
        and hugging_face.follows_model_config(own)
        and own != own.from_model_config(model.config)
    ):
        # The eager call brings `generation_config` up to date.
        raise _NeedsEagerCall("`model.config` had changed. Later calls can be compiled.")
    config = own if config is None else config
    if type(config) is not config_type:
        raise _NeedsEagerCall(f"`generation_config` is a {type(config).__name__}.")
    options = {
        name: value for name, value in vars(config).items() if name not in hugging_face.METADATA
    }
    options.update(given)
    defaults = vars(config_type())
    for name, value in options.items():
        if name in TRACED_OPTIONS:
            if not _is_literal(value):
                raise _NeedsEagerCall(f"`{name}` is not made of Python's own numbers and lists.")
            continue
        # For some options, a search takes the model's value in place of None.
        value = getattr(own, name, None) if value is None else value
        if (
            name not in defaults
            or type(value) is not type(defaults[name])
            or value != defaults[name]
        ):
            raise _NeedsEagerCall(f"`{name}` is not known to give the same when traced.")
    return options


def _is_literal(value: Any) -> bool:
    """Whether `repr` tells all about `value`, so that it can select a trace."""
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    return type(value) in LITERALS


def _input_tensors(
    model: Any, inputs: dict[str, Any], options: dict[str, Any]
) -> dict[str, tf.Tensor]:
    tensors = {}
    for name, value in inputs.items():
        if value is None:
            continue
        # transformers converts a list for the other two, but takes `input_ids` as it comes.
        types = (tf.Tensor, np.ndarray) if name == "input_ids" else (tf.Tensor, np.ndarray, list)
        tensor = tf.convert_to_tensor(value) if isinstance(value, types) else None
        if tensor is None or tensor.shape.rank != 2 or tensor.dtype.is_floating:
            raise _NeedsEagerCall(f"`{name}` is not a tensor of whole numbers with two axes.")
        tensors[name] = tensor
    if len(tensors.keys() - {"attention_mask"}) != 1:
        raise _NeedsEagerCall("The call has no prompt.")
    if len({tuple(each.shape) for each in tensors.values()}) != 1:
        raise _NeedsEagerCall("`attention_mask` does not have the shape of the prompt.")
    # Eager TensorFlow narrows a NumPy prompt where it first meets the int32 tokens. Sampling and
    # beam search have made an int64 tensor of it by then, and fail with or without a trace.
    is_narrowed = options["num_beams"] == 1 and not options["do_sample"]
    is_continued = not model.config.is_encoder_decoder
    if isinstance(inputs["input_ids"], np.ndarray) and is_narrowed and is_continued:
        tensors["input_ids"] = tf.cast(tensors["input_ids"], tf.int32)
    return tensors


def _check_sampling(options: dict[str, Any], seed: Any) -> None:
    if options["num_beams"] != 1:
        raise _NeedsEagerCall("Beam search with `do_sample` draws other numbers when traced.")
    if seed is None and tf_internals.global_seed() is not None:
        raise _NeedsEagerCall(
            "The script has set a random seed, from which `do_sample` draws other numbers when "
            "traced. A call with `seed=[a, b]` can be compiled."
        )


@contextlib.contextmanager
def _without_false_padding_warning(request: _Request) -> Iterator[None]:
    """Tracing runs both sides of a branch, so transformers would warn of any prompt's padding."""

    def is_true(record: logging.LogRecord) -> bool:
        if "right-padding was detected" not in str(record.msg):
            return True
        prompt = request.tensors.get("inputs", request.tensors.get("input_ids"))
        pad, end = request.options["pad_token_id"], request.options["eos_token_id"]
        return tf.nest.flatten(end if pad is None else pad)[0] in np.asarray(prompt)[:, -1]

    logger = logging.getLogger("transformers.generation.tf_utils")
    logger.addFilter(is_true)
    try:
        yield
    finally:
        logger.removeFilter(is_true)
