"""`guard(model.generate)` against the eager call, on tiny, random Hugging Face models."""

import concurrent.futures
import functools
import gc
import logging
import weakref

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import transformers
from support import RETREATS, assert_close, ids, only_function

from keras_xla_guard import StrictModeError, guard, report, unguard
from keras_xla_guard._entry import direct_calls, generation, kept_traces, prompts

TOKENS = dict(vocab_size=12, pad_token_id=0, eos_token_id=1, bos_token_id=2)
GPT = dict(n_embd=16, n_layer=1, n_head=2, n_positions=32, initializer_range=0.5)
BART = dict(
    d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8,
    encoder_attention_heads=2, decoder_attention_heads=2, max_position_embeddings=32,
    init_std=0.5, decoder_start_token_id=2, forced_eos_token_id=None,
    encoder_no_repeat_ngram_size=0,
)  # fmt: skip
BERT = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
SIZES = {
    "TFGPT2LMHeadModel": GPT,
    "TFGPTJForCausalLM": dict(GPT, rotary_dim=4),
    "TFCTRLLMHeadModel": dict(GPT, dff=8),
    "TFOPTForCausalLM": dict(BERT, ffn_dim=8, max_position_embeddings=32, init_std=0.5),
    "TFXGLMForCausalLM": dict(d_model=16, ffn_dim=8, num_layers=1, attention_heads=2),
    "TFT5ForConditionalGeneration": dict(
        d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0,
        relative_attention_num_buckets=8, relative_attention_max_distance=8,
    ),
    "TFBertLMHeadModel": dict(BERT, intermediate_size=8, is_decoder=True),
}  # fmt: skip
DECODER, TRANSLATOR = "TFGPT2LMHeadModel", "TFBartForConditionalGeneration"
PROMPT = tf.constant([[5, 9, 7, 11], [0, 0, 3, 4]])


def build(name=DECODER):
    tf_keras.utils.set_random_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**TOKENS, **SIZES.get(name, BART)))
    model(model.dummy_inputs)
    # As they are initialized, most models repeat one token, whatever its position.
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.shape.rank > 1:
            weight.assign(random.normal(0, 0.5, weight.shape))
    return model


# For the tests that do not change their model.
shared = functools.cache(build)


def batches(count, rows=2):
    """Prompts of one shape: whole, then padded on the left, then on the right, and so on."""
    random = np.random.default_rng(1)
    for number in range(count):
        mask = np.ones((rows, 4), "int32")
        mask[-1] = [[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 1, 0]][number % 3]
        tokens = random.integers(3, 12, (rows, 4), "int32") * mask
        yield {"input_ids": tf.constant(tokens), "attention_mask": tf.constant(mask)}


def outcome(function, *args, **kwargs):
    tf.random.set_seed(0)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        result = error
    # The script's next draw shows whether the call has used up as many numbers.
    return result, float(tf.random.uniform([]))


def assert_same(generate, model, *args, **kwargs):
    """Returns the result, or the error."""
    actual, next_draw = outcome(generate, *args, **kwargs)
    expected, expected_draw = outcome(type(model).generate, model, *args, **kwargs)
    assert type(actual) is type(expected) and next_draw == expected_draw, (actual, expected)
    if isinstance(expected, Exception):
        assert str(actual) == str(expected)
        return actual
    tf.nest.assert_same_structure(actual, expected)
    tensors = [
        [each for each in tf.nest.flatten(r) if each is not None] for r in (actual, expected)
    ]
    assert_close(*tensors, 1e-4, 1e-5)
    return actual


def reasons(generate):
    return [each.detail for each in report(generate).findings if each.id == "generate-eager"]


def assert_compiled(generate):
    assert not reasons(generate) and not ids(generate) & RETREATS, report(generate)
    assert only_function(generate).regions, report(generate)


def guarded(model, **options):
    return guard(model.generate, **{"mode": "xla", "verbose": 0, **options})


def traced(model):
    """The default mode, after enough eager calls. It traces, and spares the test a compilation."""
    generate = guarded(model, mode="auto")
    generate._is_earned = lambda calls: True
    return generate


def label(value):
    return "-".join(value) if isinstance(value, dict) else None


SEARCHES = [
    dict(eos_token_id=[1, 4, 7]),
    dict(num_beams=3, num_return_sequences=2, return_dict_in_generate=True, eos_token_id=[4, 7]),
    dict(do_sample=True, seed=[3, 4], num_return_sequences=2),
    dict(penalty_alpha=0.6, top_k=3),
]
COMPILED = [
    dict(max_new_tokens=2),
    dict(max_new_tokens=None, max_length=9, eos_token_id=None, return_dict_in_generate=True),
    dict(pad_token_id=None, eos_token_id=4, min_length=7, repetition_penalty=1.7),
    dict(suppress_tokens=[4, 5], begin_suppress_tokens=[3, 6, 7], bos_token_id=3),
    dict(forced_bos_token_id=6, forced_eos_token_id=1, decoder_start_token_id=5),
    dict(forced_decoder_ids=[[1, 3], [2, None], [5, 8]]),
    dict(num_beams=2, early_stopping=True, eos_token_id=[3, 4, 5, 6], length_penalty=2.0),
    dict(num_beams=3, repetition_penalty=1.5, min_length=6),
    dict(num_beams=4, num_return_sequences=4, forced_bos_token_id=6, forced_eos_token_id=1),
    dict(do_sample=True, seed=(-1, 2), temperature=1.5, top_k=6, top_p=0.9, eos_token_id=[4, 7]),
    dict(penalty_alpha=0.4, top_k=2, repetition_penalty=1.3, return_dict_in_generate=True),
]


@pytest.mark.parametrize("options", SEARCHES, ids=label)
@pytest.mark.parametrize("name", sorted(generation.TRACED_MODELS))
def test_each_listed_model_is_compiled(name, options):
    model = shared(name)
    generate = guarded(model)
    for batch in batches(6):
        assert_same(generate, model, **batch, **options, max_new_tokens=10)
    assert_compiled(generate)


@pytest.mark.parametrize("options", COMPILED, ids=label)
@pytest.mark.parametrize("name", [DECODER, TRANSLATOR])
def test_each_listed_option_is_compiled(name, options):
    model = shared(name)
    generate = guarded(model)
    for batch in batches(6):
        assert_same(generate, model, **batch, **{"max_new_tokens": 7, **options})
    assert_compiled(generate)


def test_no_listed_option_is_untested():
    assert set().union(*SEARCHES, *COMPILED) - {"seed"} == generation.TRACED_OPTIONS


@pytest.mark.parametrize("mode", ["auto", "xla"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_search_that_ends_early_is_cut_there(beams, mode):
    model = shared(DECODER)
    generate = guarded(model, mode=mode)
    options = dict(max_new_tokens=12, eos_token_id=[3, 4, 5, 6], num_beams=beams)
    results = [assert_same(generate, model, **batch, **options) for batch in batches(9, rows=1)]
    assert len({each.shape[1] for each in results}) > 1 and not reasons(generate)


class Alternating(transformers.TFLogitsProcessor):
    def __call__(self, input_ids, scores, cur_len):
        return scores * (-1) ** int(cur_len)


EAGER = [
    (dict(no_repeat_ngram_size=2), "`no_repeat_ngram_size`"),
    (dict(return_dict_in_generate=True, output_scores=True), "`output_scores`"),
    (dict(return_dict_in_generate=True, output_attentions=True), "`output_attentions`"),
    (dict(return_dict_in_generate=True, output_hidden_states=True), "`output_hidden_states`"),
    (dict(bad_words_ids=[[3], [4, 4], [9, 5, 9]]), "`bad_words_ids`"),
    (dict(use_cache=False), "`use_cache`"),
    (dict(min_new_tokens=2), "`min_new_tokens`"),
    (dict(do_sample=True), "random seed"),
    (dict(do_sample=True, num_beams=2, seed=[1, 2]), "Beam search"),
    (dict(logits_processor=transformers.TFLogitsProcessorList([Alternating()])), "processor"),
    (dict(max_new_tokens=np.int64(3)), "`max_new_tokens`"),
    (dict(max_new_tokens=1), "when traced"),
    (dict(num_beams=2, early_stopping="never"), "when traced"),
]


@pytest.mark.parametrize(("options", "reason"), EAGER, ids=label)
@pytest.mark.parametrize("name", [DECODER, TRANSLATOR])
def test_other_options_make_the_eager_call_and_say_so_once(name, options, reason, caplog):
    model = shared(name)
    generate = guarded(model, verbose=1)
    for batch in batches(2):
        assert_same(generate, model, **batch, **{"max_new_tokens": 4, **options})
    (said,) = reasons(generate)
    assert reason in said and caplog.text.count("[generate-eager]") == 1


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        (DECODER, (), {}),
        (DECODER, (PROMPT,), {"token_type_ids": PROMPT}),
        (TRANSLATOR, (PROMPT,), {"decoder_input_ids": PROMPT}),
        ("TFBertLMHeadModel", (PROMPT,), {}),
    ],
)
def test_other_inputs_and_models_make_the_eager_call(name, args, kwargs):
    generate = guarded(shared(name))
    assert_same(generate, shared(name), *args, **kwargs, max_new_tokens=4)
    assert reasons(generate)


def test_a_model_with_code_of_the_users_makes_the_eager_call():
    class TFGPT2LMHeadModel(transformers.TFGPT2LMHeadModel):
        pass

    patched = build()
    patched.prepare_inputs_for_generation = functools.partial(patched.prepare_inputs_for_generation)
    for model in (TFGPT2LMHeadModel(patched.config), patched):
        model(PROMPT)
        generate = guarded(model)
        assert_same(generate, model, PROMPT, max_new_tokens=3)
        assert reasons(generate)


@pytest.mark.parametrize("options", [{}, *SEARCHES[1:]], ids=label)
@pytest.mark.parametrize("name", [DECODER, TRANSLATOR])
def test_every_form_of_input(name, options):
    model, options = shared(name), {**options, "max_new_tokens": 3}
    generate, wide = traced(model), PROMPT.numpy().astype("int64")
    for prompt in (PROMPT, PROMPT.numpy(), wide, tf.constant(wide), wide.tolist()):
        assert_same(generate, model, prompt, **options)
        assert_same(generate, model, input_ids=prompt, attention_mask=wide > 0, **options)
    encoding = transformers.BatchEncoding({"input_ids": wide, "attention_mask": np.sign(wide)})
    assert_same(generate, model, **encoding, **options)
    assert_same(generate, model, encoding, **options)
    assert all("`input_ids` is not a tensor" in each for each in reasons(generate))


@pytest.mark.parametrize(
    "options",
    [
        dict(max_new_token=3),
        dict(max_new_tokens=0),
        dict(max_new_tokens=None, max_length=4),
        dict(max_new_tokens=40, eos_token_id=99),
        dict(min_length=30),
        dict(num_return_sequences=2),
        dict(repetition_penalty=2),
        dict(bad_words_ids=[[12]]),
        dict(suppress_tokens=[3, 12]),
        dict(forced_decoder_ids=[[5, 12]], eos_token_id=99),
        dict(do_sample=True, seed=3),
        dict(do_sample=True, seed=[1, 2], temperature=0.0),
        dict(generation_config={"num_beams": 2}),
        dict(input_ids=PROMPT),
        dict(inputs=PROMPT + 1),
        dict(inputs=PROMPT - 1),
        dict(inputs=PROMPT[0]),
        dict(attention_mask=PROMPT[:, :3]),
    ],
    ids=label,
)
def test_a_bad_argument_raises_the_eager_error(options):
    model = shared(DECODER)
    generate = guarded(model)
    error = assert_same(generate, model, **{"inputs": PROMPT, "max_new_tokens": 3, **options})
    assert isinstance(error, Exception) and not reasons(generate)


def test_a_bad_token_raises_after_good_calls_and_spoils_no_later_one():
    model = shared(DECODER)
    generate = guarded(model)
    for prompt in (PROMPT, PROMPT, PROMPT + 1, PROMPT - 1, PROMPT):
        assert_same(generate, model, prompt, max_new_tokens=3)
    assert not reasons(generate)


def test_options_that_change_between_calls():
    model = build()
    generate = traced(model)
    config = transformers.GenerationConfig(max_new_tokens=3, suppress_tokens=[1])
    for _ in range(2):
        result = assert_same(generate, model, PROMPT, config)
        config.suppress_tokens.append(int(result[0, -1]))
    assert not reasons(generate)
    for owner, length in (("config", 6), ("config", 7), ("generation_config", 8)):
        getattr(model, owner).max_length = length
        for _ in range(2):
            assert assert_same(generate, model, PROMPT, eos_token_id=99).shape[1] == length
    assert len(reasons(generate)) == 1
    model.generation_config.update(return_dict_in_generate=True, output_scores=True)
    assert assert_same(generate, model, PROMPT).scores
    assert assert_same(generate, model, PROMPT, output_scores=None).scores


def test_weights_that_change_between_calls():
    model = build()
    generate = traced(model)
    assert_same(generate, model, PROMPT, max_new_tokens=5)
    embeddings = model.get_input_embeddings()
    embeddings.embeddings.assign(embeddings.embeddings[::-1])
    assert_same(generate, model, PROMPT, max_new_tokens=5)
    model.resize_token_embeddings(20)
    assert_same(generate, model, PROMPT + 5, max_new_tokens=5)
    assert not reasons(generate)


def test_a_model_is_built_by_the_eager_call():
    results = []
    for wrap in (lambda method: method, guard):
        tf_keras.utils.set_random_seed(0)
        model = transformers.TFGPT2LMHeadModel(shared(DECODER).config)
        generate = wrap(model.generate)
        results.append([generate(PROMPT, max_new_tokens=3) for _ in range(2)])
    assert_close(*results)


def test_a_new_seed_needs_no_new_trace():
    model = shared(DECODER)
    generate = guarded(model)
    for seed in ([1, 2], (3, 4), np.array([5, 6]), [2**40, -7]):
        assert_same(generate, model, PROMPT, do_sample=True, seed=seed, max_new_tokens=6)
    assert generate._traces.made == 1


def test_sampling_is_compiled_until_the_script_sets_a_seed():
    model = shared(DECODER)
    generate, options = guarded(model), dict(do_sample=True, max_new_tokens=6, temperature=9.0)
    tf.random.set_seed(None)
    assert len({generate(PROMPT, **options).numpy().tobytes() for _ in range(4)}) > 2
    assert_close(generate(PROMPT, **options, top_k=1), model.generate(PROMPT, max_new_tokens=6))
    assert_compiled(generate)
    assert_same(generate, model, PROMPT, **options)
    assert reasons(generate)


def test_sampling_from_the_best_tokens_draws_no_warning():
    generate = guarded(shared(DECODER))
    for batch in batches(3):
        generate(**batch, do_sample=True, seed=[1, 2], top_k=3, max_new_tokens=4)
    assert not any(each.kind.is_warning for each in report(generate).findings)


def test_only_right_padding_is_warned_of(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    for prompt, is_warned in ((PROMPT, False), (PROMPT[:, ::-1], True)):
        traced(shared(DECODER))(prompt, max_new_tokens=2)
        assert ("right-padding" in caplog.text) == is_warned


def test_threads_and_tapes():
    model = shared(DECODER)
    generate, options = guarded(model), dict(max_new_tokens=12, eos_token_id=[3, 4, 5, 6])
    prompts = list(batches(8, rows=1))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda batch: generate(**batch, **options), prompts))
    assert_close(results, [model.generate(**batch, **options) for batch in prompts])
    with tf.GradientTape():
        assert_same(generate, model, **prompts[0], **options)


def test_guarding_again_and_unguarding():
    model = build()
    generate = model.generate = guarded(model)
    assert_same(generate, model, PROMPT, max_new_tokens=3)
    assert_compiled(generate)
    assert only_function(generate).name == "generate"
    assert guard(generate, mode="strict", verbose=0) is generate
    with pytest.raises(StrictModeError, match="no_repeat_ngram_size"):
        generate(PROMPT, max_new_tokens=3, no_repeat_ngram_size=2)
    assert unguard(generate) is generate
    assert_same(generate, model, PROMPT, max_new_tokens=3, no_repeat_ngram_size=2)
    assert not report(generate).functions


def test_a_script_that_traces_generate_gets_the_traced_form():
    model, options = shared(DECODER), dict(max_new_tokens=12, eos_token_id=list(range(1, 12)))
    stock = tf.function(model.generate, jit_compile=True)
    expected, generate = stock(PROMPT, **options), guarded(model)
    assert expected.shape[1] == 16
    assert_close(guard(stock)(PROMPT, **options), expected)
    assert_close(tf.function(lambda prompt: generate(prompt, **options))(PROMPT), expected)


@pytest.mark.parametrize(
    "name", [*sorted(prompts.PADDED_ON_THE_LEFT), TRANSLATOR, "TFT5ForConditionalGeneration"]
)
@pytest.mark.parametrize("has_a_mask", [True, False])
def test_prompts_of_many_lengths_share_a_few_traces(name, has_a_mask):
    model, random = shared(name), np.random.default_rng(2)
    generate = guarded(model)
    for length in (5, 3, 9, 14, 2, 11, 7):
        tokens = random.integers(3, 12, (2, length), "int32")
        tokens[1, 0] = 0
        mask = {"attention_mask": tf.constant(np.int32(tokens > 0))} if has_a_mask else {}
        assert_same(generate, model, tf.constant(tokens), **mask, max_new_tokens=4)
    assert_compiled(generate)
    assert generate._traces.made == 1


def test_the_default_mode_stays_eager_until_calls_have_paid_for_a_trace(monkeypatch):
    model = shared(DECODER)
    generate = guarded(model, mode="auto")
    assert_same(generate, model, PROMPT, max_new_tokens=2)
    assert generate._traces.made == 0
    (waiting,) = generate._traces._eager.values()
    waiting.calls.record(1000.0)
    monkeypatch.setattr(direct_calls, "_IMPORTED_AT", direct_calls._IMPORTED_AT - 1000)
    for tokens in (2, 3):
        assert_same(generate, model, PROMPT, max_new_tokens=tokens)
        assert generate._traces.made == 1


def graphs_of_searches():
    gc.collect()
    graphs = [each for each in gc.get_objects() if issubclass(type(each), tf.Graph)]
    return weakref.WeakSet(each for each in graphs if getattr(each, "name", "") == "generate")


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(kept_traces, "MOST_TRACES", 2)
    monkeypatch.setattr(kept_traces, "MOST_EAGER_KINDS", 4)


def test_ever_changing_options_and_shapes_fall_back_on_the_eager_call(little_room):
    model = shared(DECODER)
    generate = guarded(model)
    for rows in range(1, 9):
        prompt = tf.tile(PROMPT[:1], [rows, 1])
        assert_same(generate, model, prompt, max_new_tokens=2)
        assert_same(generate, model, PROMPT, max_new_tokens=2, repetition_penalty=1 + rows / 9)
    assert generate._traces.made == 2 and len(generate._traces._eager) == 4
    (said,) = reasons(generate)
    assert "keeps coming back" in said


def test_options_that_come_back_replace_a_trace_which_is_freed(little_room):
    model, others = shared(DECODER), graphs_of_searches()
    generate = guarded(model)
    for tokens, calls in ((2, 1), (3, 1), (4, 3), (5, 5)):
        for _ in range(calls):
            assert_same(generate, model, PROMPT, max_new_tokens=tokens)
    assert generate._traces.made == 4
    assert len(graphs_of_searches() - others) == 2


def test_calls_that_fail_when_traced_are_not_traced_without_end(little_room):
    model, others = shared(DECODER), graphs_of_searches()
    generate = guarded(model)
    for number in range(8):
        assert_same(generate, model, PROMPT, max_new_tokens=1, repetition_penalty=2 + number / 9)
    assert generate._traces.made == 2 and len(generate._traces._eager) == 4
    assert not graphs_of_searches() - others
