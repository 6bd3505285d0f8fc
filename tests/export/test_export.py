"""`export`: the file gives plain's results, in XLA for verified shapes and plain for others."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import RETREATS, Callback, assert_close, normal, run_python, small_model

from keras_xla_guard import StrictModeError, export, guard
from keras_xla_guard._compat import xla_ops


def exported(target, folder, *inputs, **options):
    report = export(target, folder, *inputs, verbose=0, **options)
    assert report.functions[0].verified and not {f.id for f in report.findings} & RETREATS, report
    return tf.saved_model.load(str(folder))


def served(folder, *inputs):
    loaded = tf.saved_model.load(str(folder))  # It owns the variables.
    return loaded.serve(*inputs)


def ranker():
    words, ids = keras.Input((6,), dtype="string", name="words"), keras.Input((), 32, "int32")
    x = layers.Embedding(5, 8)(layers.StringLookup(vocabulary=list("abcd"))(words))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = layers.GlobalAveragePooling1D()(x) + layers.Embedding(7, 8)(ids)
    return keras.Model({"words": words, "ids": ids}, layers.Dense(2)(layers.Dropout(0.5)(x)))


def requests(size):
    rng = np.random.default_rng(size)
    return {"words": rng.choice(list("abcdz"), (size, 6)), "ids": rng.integers(7, size=size)}


@pytest.mark.core
@pytest.mark.cpu_only("On the simulator a bad index raises, and on a card it does not.")
def test_a_session_serves_it_without_keras_or_the_guard(tmp_path):
    model, cases = ranker(), {}
    exported(model, tmp_path / "model", requests(8), batch_sizes=[1])
    for size in (8, 1, 5):
        batch = requests(size)
        plain = model({name: tf.constant(each) for name, each in batch.items()})
        cases |= {f"{name}{size}": each for name, each in {**batch, "plain": plain}.items()}
    np.savez(tmp_path / "cases.npz", **cases)
    run_python(
        """
        import sys
        sys.modules["keras"] = sys.modules["keras_xla_guard"] = None
        import numpy as np, pytest, tensorflow as tf
        v1, cases = tf.compat.v1, np.load(sys.argv[2])
        with v1.Session(graph=tf.Graph()) as session:
            signature = v1.saved_model.load(session, ["serve"], sys.argv[1]).signature_def
            inputs, outputs = signature["serving_default"].inputs, signature["serve"].outputs
            (other,) = set(inputs) - {"words"}

            def serve(words, ids):
                feeds = {inputs["words"].name: words, inputs[other].name: ids}
                result = signature["serving_default"].outputs["output_0"].name
                seen, options = v1.RunMetadata(), v1.RunOptions(trace_level=1)
                scores = session.run(result, feeds, options, seen)
                labels = [n.timeline_label for d in seen.step_stats.dev_stats for n in d.node_stats]
                return scores, any("MatMul" in each for each in labels)

            for size in (8, 1, 5):
                scores, ran_plain = serve(cases[f"words{size}"], cases[f"ids{size}"])
                np.testing.assert_allclose(scores, cases[f"plain{size}"], 1e-4, 1e-5)
                assert ran_plain == (size == 5), size
                with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
                    serve(cases[f"words{size}"], cases[f"ids{size}"] + 7)
        """,
        tmp_path / "model",
        tmp_path / "cases.npz",
    )


def test_only_verified_shapes_reach_xla(tmp_path, miscompile):
    miscompile("Tanh", lambda op, x: op.keep(x)[0] + 1)
    options = {"input_signature": [tf.TensorSpec((None, None))], "verify": False, "verbose": 0}
    export(tf.tanh, tmp_path, normal(4, 3), batch_sizes=[2], **options)
    serve = tf.saved_model.load(str(tmp_path)).serve
    errors = [float(serve(tf.zeros(shape))[0, 0]) for shape in ([4, 3], [2, 3], [3, 3], [4, 5])]
    assert errors == [1, 1, 0, 0]


def test_a_wrong_op_stays_out_of_the_file(tmp_path, miscompile):
    miscompile("Tanh", lambda op, x: op.keep(x)[0] + 1)
    model, x = small_model(), normal(4, 4)
    assert "wrong-result" in {each.id for each in export(model, tmp_path, x).findings}
    assert_close(served(tmp_path, x), model(x))


def test_a_nan_that_only_xla_makes_is_held_back(tmp_path, miscompile):
    miscompile("Tanh", lambda op, x: op.keep(x)[0] * (x / x))
    loaded = exported(lambda x: tf.tanh(x) * 2, tmp_path, normal(3))
    assert_close(loaded.serve(tf.zeros(3)), tf.zeros(3))


def test_it_has_the_signatures_of_model_export(tmp_path):
    model = guard(small_model())
    model.export(tmp_path / "keras")
    theirs = tf.saved_model.load(str(tmp_path / "keras")).signatures
    ours = exported(model, tmp_path / "ours", normal(4, 4).astype("float64")).signatures
    for name in ("serve", "serving_default"):
        assert ours[name].structured_input_signature == theirs[name].structured_input_signature
        assert ours[name].structured_outputs == theirs[name].structured_outputs


@pytest.mark.core
def test_a_function_keeps_its_tables_assets_and_variables(tmp_path):
    vocabulary = tmp_path / "vocabulary.txt"
    vocabulary.write_text("a\nb\nc\n")
    lines = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticVocabularyTable(lines, 1)
    weights, calls, large = tf.Variable(normal(4, 2)), tf.Variable(0.0), tf.ones([2, 200])

    def score(words, scale):
        rows = tf.gather(weights, table.lookup(words)) @ large
        return {"score": tf.sin(rows) * scale, "calls": calls.assign_add(1.0)}

    words = tf.constant(["c", "z", "a"])
    exported(score, tmp_path / "model", words, 2.0, batch_sizes=[3])
    assert calls.numpy() == 0
    vocabulary.unlink()
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    for each in (words, words[:1], words):
        assert_close(loaded.serve(each, tf.constant(3.0)), score(each, 3.0))
    assert set(loaded.signatures["serving_default"].structured_input_signature[1]) == {
        "words",
        "scale",
    }


def test_a_request_has_the_keys_of_a_dict(tmp_path):
    class Scorer(keras.Model):
        def call(self, inputs):
            return tf.tanh(inputs["input_ids"]) * inputs["Sepal length"]

    batch, model = {"input_ids": normal(4, 3), "Sepal length": normal(4, 1)}, Scorer()
    exported(model, tmp_path, batch)
    loaded = tf.saved_model.load(str(tmp_path))
    signature = loaded.signatures["serving_default"]
    request = {key.replace(" ", "_"): tf.constant(value) for key, value in batch.items()}
    assert_close(signature(**request)["output_0"], model(batch))
    assert_close(loaded.serve(batch), model(batch))


def test_sizes_that_depend_on_the_data(tmp_path):
    table = tf.Variable(normal(9, 4))

    def embed(texts):
        words = tf.strings.to_hash_bucket_fast(tf.strings.split(texts).to_tensor(), 9)
        x = tf.tanh(tf.gather(table, words))
        return tf.reduce_sum(x, 1), [tf.reduce_mean(tf.boolean_mask(x, x > 0)), None]

    loaded = exported(embed, tmp_path, ["a b", "c"], batch_sizes=[2])
    for texts in (["a b", "c"], ["d", "e f"], ["a b c d", "c"], ["a"]):
        (sums, (mean, nothing)), expected = loaded.serve(tf.constant(texts)), embed(texts)
        assert_close([sums, mean], [expected[0], expected[1][0]])
        assert nothing is None


def test_recurrent_layers_ragged_inputs_and_fresh_random_numbers(tmp_path):
    tf.random.set_seed(None)
    gru = layers.GRU(3)
    gru.build((None, None, 2))

    def step(rows):
        return gru(rows.to_tensor()), tf.random.uniform([4])

    rows = tf.RaggedTensor.from_row_lengths(normal(5, 2), [2, 3])
    exported(step, tmp_path, rows)
    first, second = (served(tmp_path, rows) for _ in range(2))
    assert_close(first[0], step(rows)[0])
    assert (first[1] != second[1]).numpy().all()


def test_a_python_callback_is_refused_with_its_line(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)calls back into Python.*scale = tf.py_function"):
        export(small_model(Callback()), tmp_path / "new" / "model", normal(2, 4))
    assert not os.listdir(tmp_path)


def test_a_failure_harms_no_folder(tmp_path, monkeypatch):
    first, second, x = small_model(), small_model(), normal(2, 4)
    exported(first, tmp_path, x)
    (tmp_path / "notes.txt").write_text("mine")
    before, save = sorted(os.listdir(tmp_path)), tf.saved_model.save

    def run_out_of_space(*arguments):
        save(*arguments)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(tf.saved_model, "save", run_out_of_space)
        for folder in (tmp_path, tmp_path / "a" / "b"):
            with pytest.raises(OSError, match="No space"):
                export(second, folder, x)
    assert sorted(os.listdir(tmp_path)) == before
    assert_close(served(tmp_path, x), first(x))
    exported(second, tmp_path, x)
    assert_close(served(tmp_path, x), second(x))
    assert sorted(os.listdir(tmp_path)) == before


def test_bad_input_is_refused_by_name(tmp_path):
    model, x = small_model(), normal(2, 4)
    (tmp_path / "file").touch()
    (tmp_path / "project" / "assets").mkdir(parents=True)
    out = tmp_path / "out"
    for error, words, call in [
        (NotADirectoryError, "is a file", lambda: export(model, tmp_path / "file", x)),
        (FileExistsError, "no SavedModel", lambda: export(model, tmp_path / "project", x)),
        (TypeError, "example batch", lambda: export(model, out)),
        (ValueError, "batch_sizes", lambda: export(model, out, x, batch_sizes=[0])),
        (ValueError, "takes 1 inputs", lambda: export(model, out, x, x)),
        (ValueError, "is not in", lambda: export(lambda i: tf.gather(x, i) * 2, out, [5])),
        (StrictModeError, "strings", lambda: export(tf.strings.length, out, ["a"], mode="strict")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert not out.exists()


def compiled_model():
    model = small_model()
    model.compile("sgd", "mse", jit_compile=True)
    model.predict(normal(2, 4), verbose=0)
    return model


def nested_compiled_functions():
    weight = tf.Variable(normal(4, 4))
    inner = tf.function(lambda x: tf.tanh(x @ weight), jit_compile=True)

    @tf.function(jit_compile=True)
    def middle(x):
        (y,) = tf.while_loop(lambda y: True, lambda y: (inner(y),), (x,), maximum_iterations=3)
        return tf.cond(y[0, 0] > 0, lambda: inner(y), lambda: -inner(x))

    return tf.function(lambda x: middle(x) + 1, jit_compile=True)


def grouped_convolution():
    # Keras compiles such a layer by itself.
    grouped = layers.Conv1D(2, 1, groups=2)
    return keras.Sequential([keras.Input((4,)), layers.Reshape((2, 2)), grouped])


@pytest.mark.parametrize(
    "make",
    [
        compiled_model,
        lambda: tf.function(lambda x: tf.sin(x), jit_compile=True),
        nested_compiled_functions,
        lambda: guard(nested_compiled_functions(), verbose=0),
        grouped_convolution,
    ],
)
def test_mode_off_leaves_no_xla_in_the_file(tmp_path, make):
    target, x = make(), normal(2, 4)
    export(target, tmp_path, x, mode="off")
    assert b"_Xla" not in (tmp_path / "saved_model.pb").read_bytes()
    assert_close(served(tmp_path, x), target(x))


def test_mode_off_writes_the_fingerprint_of_the_edited_graph(tmp_path, monkeypatch):
    save, checksums = tf.saved_model.save, []

    def checksum(folder):
        return tf.saved_model.experimental.read_fingerprint(str(folder)).saved_model_checksum

    def noting(module, folder, signatures):
        save(module, folder, signatures)
        checksums.append(checksum(folder))

    monkeypatch.setattr(tf.saved_model, "save", noting)
    export(nested_compiled_functions(), tmp_path, normal(2, 4), mode="off")
    assert checksum(tmp_path) not in (0, *checksums)


def test_mode_off_names_the_op_that_needs_xla(tmp_path):
    @tf.function(jit_compile=True)
    def window(x):
        return xla_ops.dynamic_slice(x, [0, 0], [1, 2])

    @tf.function(jit_compile=True)
    def sums(x):
        return tf.raw_ops.SegmentSumV2(data=x, segment_ids=[0, 0], num_segments=1)

    @tf.function(jit_compile=True)
    def dilated(x):
        with tf.device("CPU"):
            volume = tf.reshape(tf.cast(x, tf.float64), [-1, 2, 2, 1, 1])
            kernel = tf.ones([1, 1, 1, 1, 1], tf.float64)
            return tf.nn.conv3d(
                volume, kernel, [1] * 5, "SAME", dilations=[1, 2, 2, 1, 1], name="blur"
            )

    def calling(function):
        return lambda x: function(x) * 2

    for function, words in [
        (window, "only XLA can run XlaDynamicSlice"),
        (sums, r"(?s)only XLA can run SegmentSumV2.*test_export.py"),
        (dilated, r"without XLA Conv3D \(node blur\) fails on the example: CPU .*dilated"),
    ]:
        with pytest.raises(ValueError, match=words):
            export(calling(function), tmp_path / "out", normal(2, 4), mode="off")
    assert not os.listdir(tmp_path)


def test_every_length_up_to_the_examples_is_served_in_xla(tmp_path, miscompile):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Conv1D(4, 3, 2, "same", activation="tanh")(layers.Embedding(9, 4)(tokens))
    x = layers.MultiHeadAttention(2, 2)(x, x)
    model = keras.Model(tokens, [x, layers.GlobalAveragePooling1D()(x)])
    shapes = [(2, 12), (2, 7), (2, 2), (2, 13), (3, 7)]
    batches = [np.random.default_rng(0).integers(9, size=each, dtype="int32") for each in shapes]
    loaded = exported(model, tmp_path / "right", batches[0])
    assert_close([loaded.serve(each) for each in batches], list(map(model, batches)), atol=1e-5)

    miscompile("Tanh", lambda op, x: op.keep(x)[0] + 1)
    export(model, tmp_path / "marked", batches[0], verify=False, verbose=0)
    marked = tf.saved_model.load(str(tmp_path / "marked"))
    in_xla = [not np.allclose(marked.serve(each)[1], model(each)[1], atol=1e-4) for each in batches]
    assert in_xla == [True, True, True, False, False]
