"""Plans for a GPU, checked without one: by the registry, and by lowering each region to HLO."""

import dataclasses
import importlib
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import Callback, assert_compiles_whole, normal, run_both

from keras_xla_guard._build.executable import compile_step
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.function_hooks import TracedFunction
from keras_xla_guard._diagnose import kernels
from keras_xla_guard._diagnose.obstacles import finding_of
from keras_xla_guard._diagnose.target import Target, device_type
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.function import launcher
from keras_xla_guard._graph.ir import Value, argument
from keras_xla_guard._options import Options
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._runtime import families
from keras_xla_guard._runtime.trace import Trace
from keras_xla_guard._schedule.variants import Family
from keras_xla_guard._trial.comparison import disagreements
from keras_xla_guard._trial.copies import try_out
from keras_xla_guard._trial.lowering import compiler_ir
from keras_xla_guard._trial.reference import Reference

CPU, GPU = (f"/job:localhost/replica:0/task:0/device:{kind}:0" for kind in ("CPU", "GPU"))
layers = keras.layers
needs_gpu_kernels = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="This build lists no plain GPU kernels."
)


class Planned:
    """A step planned for `device`, as if its variables were there, except those `on_cpu`."""

    def __init__(self, step, *args, device=GPU, on_cpu=(), signature=None, **options):
        args = [tf.constant(arg) for arg in args]
        self.concrete = tf.function(step).get_concrete_function(*(signature or args))
        trace, inputs = (
            Trace(TracedFunction.of(self.concrete)),
            args + self.concrete.captured_inputs,
        )
        variables = {
            place: CPU if any(tensor is variable.handle for variable in on_cpu) else device
            for place, tensor in enumerate(inputs)
            if tensor.dtype == tf.resource
        }
        target = Target(device, tf_internals.is_deterministic(), variables)
        planning = trace.plan_for(target, Options(**options))
        self.executable = compile_step(planning.prepared, planning.policy)
        self.prepared, self.plan = planning.prepared, self.executable.plan
        self.regions = list(self.executable.regions.values())
        inputs = trace.stream_states(CPU).after(inputs)
        self.known = dict(zip(map(Value, self.prepared.graph.args), inputs, strict=True))
        reasons = ((node.op, finding_of(why)) for node, why in self.plan.outside.items())
        self.outside = {pair for pair in reasons if pair[1]}

    def inputs(self, region):
        return [
            self.known[value] if value in self.known else tf.zeros(value.shape, value.dtype)
            for value in region.inputs
        ]

    def hlo(self, device_type="GPU", stage="hlo"):
        texts = [compiler_ir(r, self.inputs(r), stage, device_type) for r in self.regions]
        assert texts and all(text.startswith("HloModule") for text in texts)
        return texts


def training(shape, *stack, loss="mse", dtype="float32"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *stack])
    model.compile("adam", loss, jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    return lambda x, y: model.train_step((x, y))


def test_cnn_with_pooling_and_dropout_under_determinism(determinism):
    stack = [layers.Conv2D(2, 3), layers.MaxPooling2D(), layers.Dropout(0.5), layers.Flatten()]
    planned = Planned(training((6, 6, 1), *stack), normal(2, 6, 6, 1), normal(2, 8))
    (hlo,) = planned.hlo()
    assert not planned.outside
    assert " convolution(" in hlo and " rng-bit-generator(" in hlo
    assert " select-and-scatter(" not in hlo


def test_relaxed_pooling_lowers_and_leaves_determinism_on(determinism):
    step = training((6, 6, 1), layers.Conv2D(2, 3), layers.MaxPooling2D())
    planned = Planned(step, normal(2, 6, 6, 1), normal(2, 2, 2, 2), determinism="relax")
    (region,) = [region for region in planned.regions if region.plan.colour.is_relaxed]
    assert " select-and-scatter(" in compiler_ir(region, planned.inputs(region), "hlo", "GPU")
    assert tf_internals.is_deterministic()


def test_embedding_with_a_masked_loss_and_sparse_labels():
    def loss(labels, logits):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels, tf.int32), logits)
        return tf.reduce_mean(tf.boolean_mask(losses, labels > 0))

    tokens = np.array([[1, 2, 0], [3, 0, 0]], "int32")
    step = training((3,), layers.Embedding(5, 4), layers.Dense(5), loss=loss, dtype="int32")
    planned = Planned(step, tokens, tokens)
    (hlo,) = planned.hlo()
    assert not planned.outside and planned.plan.padded
    assert " gather(" in hlo and "[<=" not in hlo


def test_recurrent_loop_with_its_gradient():
    planned = Planned(training((3, 2), layers.GRU(2)), normal(2, 3, 2), normal(2, 2))
    (hlo,) = planned.hlo()
    assert not planned.outside and hlo.count(" while(") >= 2


def test_cudnn_runs_between_regions(monkeypatch):
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    step = training((3, 2), layers.Dense(2), layers.LSTM(2), layers.Dense(1))
    planned = Planned(step, normal(2, 3, 2), normal(2, 1))
    assert planned.outside == {("CudnnRNNV3", "no-kernel"), ("CudnnRNNBackpropV3", "no-kernel")}
    # The kernel's scratch space, whose size only cuDNN knows, must not reach a region.
    taken = [value for region in planned.regions for value in region.inputs]
    assert not [value for value in taken if value.node.op == "CudnnRNNV3" and value.port > 2]
    assert len(planned.hlo()) == 3


def test_python_callback_splits_the_step():
    weights = tf.Variable(normal(4, 4))

    def step(x):
        hidden = tf.tanh(x @ weights)
        scale = tf.ensure_shape(tf.py_function(lambda h: 1.0, [hidden], tf.float32), [])
        weights.assign_sub(scale * tf.matmul(x, hidden, transpose_a=True))

    planned = Planned(step, normal(2, 4))
    assert planned.outside == {("EagerPyFunc", "python-callback")}
    first, second = planned.regions
    inputs = [planned.known.get(v, tf.zeros(v.shape if v.shape else [])) for v in second.inputs]
    assert " dot(" in compiler_ir(first, planned.inputs(first), "hlo", "GPU")
    assert " dot(" in compiler_ir(second, inputs, "hlo", "GPU")


def test_variables_written_in_loops_and_branches():
    total, table = tf.Variable(0.0), tf.Variable(normal(4, 2))

    def step(x, rows):
        for i in tf.range(3):
            total.assign_add(tf.sin(x[i]))
            if total > 0:
                table.scatter_add(tf.IndexedSlices(tf.cos(tf.gather(table, rows)), rows))

    (hlo,) = Planned(step, normal(3), [0, 1]).hlo()
    assert all(f" {op}(" in hlo for op in ("while", "conditional", "sine", "cosine", "scatter"))


def test_int32_convolution_is_outside_for_a_gpu_only():
    def step(x):
        return tf.nn.conv2d(x, tf.ones([2, 2, 1, 1], tf.int32), 1, "VALID")

    x = np.ones((1, 3, 3, 1), "int32")
    assert Planned(step, x).outside == {("Conv2D", "no-kernel")}
    for_cpu = Planned(step, x, device=CPU)
    assert not for_cpu.outside and for_cpu.hlo("CPU")
    with pytest.raises(ValueError, match="Conv2D"):
        for_cpu.hlo("GPU")


def test_variable_pinned_to_the_cpu():
    table, weights = tf.Variable(normal(5, 4)), tf.Variable(normal(4, 4))
    planned = Planned(lambda rows: tf.gather(table, rows) @ weights, [1, 2], on_cpu=[table])
    assert planned.outside == {("ResourceGather", "other-device")}
    assert len(planned.hlo()) == 1


def test_gather_gives_zeros_on_a_gpu_and_is_checked_on_a_cpu():
    def step(x, rows):
        return tf.gather(x, rows) * 2

    x = normal(3, 2)
    for_gpu, for_cpu = (Planned(step, x, [1, 7, -1], device=device) for device in (GPU, CPU))
    assert for_cpu.regions[0].lowered.can_fail_in_a_step
    (region,) = for_gpu.regions
    assert not region.lowered.check_owners and for_gpu.hlo()
    result = region.xla(for_gpu.inputs(region) + list(map(tf.constant, region.lowered.parameters)))[
        0
    ]
    np.testing.assert_array_equal(result, [x[1] * 2, [0, 0], [0, 0]])


def test_lowering_moves_no_variable_and_no_stream():
    total = tf.Variable(1.0)

    def step(x):
        return total.assign_add(tf.reduce_sum(x * tf.random.uniform([2])))

    for_gpu, for_cpu = (Planned(step, normal(2), device=device) for device in (GPU, CPU))
    tf.random.set_seed(0)
    expected = tf.random.normal([])
    tf.random.set_seed(0)
    assert for_gpu.hlo() and for_cpu.hlo("CPU") != for_cpu.hlo("CPU", "optimized_hlo")
    assert tf.random.normal([]) == expected and total.numpy() == 1
    for planned in (for_gpu, for_cpu):
        counter = list(planned.known.values())[-1]
        assert tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int64)[0] == 0
    with pytest.raises(ValueError, match="only stage"):
        for_gpu.hlo("GPU", "optimized_hlo")


@needs_gpu_kernels
def test_a_gate_leaves_the_data_on_the_gpu():
    def step(pixels, x):
        tf.debugging.assert_non_negative(x)
        return tf.cast(pixels, tf.float32) * x

    signature = [tf.TensorSpec([None], tf.uint8), tf.TensorSpec(None)]
    planned = Planned(step, np.ones(2, "uint8"), normal(2), signature=signature)
    program = dataclasses.replace(planned.executable, layout=Layout.GATED).program
    for node in program.function.definition.nodes.values():
        if node.device == GPU:
            assert kernels.has_plain_kernel(node, "GPU"), node
        elif node.device == CPU:
            assert not [v for v in node.inputs if v.node.op == "_Arg" and v.dtype != tf.resource]


def test_a_gate_on_another_device_than_the_host():
    def step(x):
        with tf.device("/CPU:1"):
            scale = tf.py_function(lambda x: x + 1, [x], tf.float32)
            return tf.tanh(scale @ x)

    run_both(step, normal(2, 2), normal(3, 3))


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("dtype", "deterministic", "expected"),
    [(tf.float32, False, "GPU"), (tf.float32, True, "CPU"), (tf.int32, False, "CPU")],
)
def test_whose_kernel_scatters_in_a_plain_step(dtype, deterministic, expected):
    inputs = [Value(argument(each)) for each in (dtype, tf.int32, dtype)]
    node = Builder([]).node("TensorScatterAdd", *inputs)
    assert kernels.plain_device_type(node, "GPU", deterministic) == expected


def test_code_that_names_an_absent_gpu_keeps_the_checks_of_the_cpu():
    def step(x, rows):
        with tf.device("/GPU:0"):
            return tf.gather(x, rows) * 2

    guarded = assert_compiles_whole(step, (normal(3, 2), np.array([1, 2])))
    with pytest.raises(tf.errors.InvalidArgumentError):
        guarded(tf.constant(normal(3, 2)), tf.constant(np.array([1, 7])))


def _masked_loss(labels, predictions):
    return tf.reduce_mean(tf.boolean_mask(predictions, labels[:, 0] > 0) ** 2)


def _loss_scaling():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, dtype="mixed_float16")])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    model.compile(optimizer, "mse", jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    return lambda x, y: model.train_step((x, y)), normal(2, 3), normal(2, 2)


def _replicas():
    weights = [tf.Variable(normal(3, 3)) for _ in range(2)]

    def step(x, rows):
        for index, each in enumerate(weights):
            with tf.device(f"/GPU:{index}"):
                summed = tf.raw_ops.CollectiveReduceV2(
                    input=tf.math.unsorted_segment_sum(tf.tanh(x @ each), rows, 3),
                    **{"group_size": 2, "group_key": 1, "instance_key": 1, "ordering_token": []},
                    **{"merge_op": "Add", "final_op": "Id"},
                )
                each.assign_sub(summed / 8)

    return step, normal(2, 3), [0, 2]


def _resizing(method):
    resize = layers.Lambda(lambda x: tf.image.resize(x, (7, 5), method))
    return training((4, 4, 1), layers.Dense(2), resize), normal(2, 4, 4, 1), normal(2, 7, 5, 2)


def _sparse_product():
    matrix = tf.sparse.from_dense(np.eye(2, dtype="float32"))
    product = layers.Lambda(lambda x: tf.sparse.sparse_dense_matmul(matrix, x), lambda s: s)
    return training((3,), layers.Dense(2), product), normal(2, 3), normal(2, 2)


def _experts():
    def route(x):
        choice = tf.cast(x[:, 0] > 0, tf.int32)
        rows, (a, b) = (tf.dynamic_partition(each, choice, 2) for each in (tf.range(2), x))
        return tf.reshape(tf.dynamic_stitch(rows, [tf.sin(a), b * 2]), [2, 2])

    stack = layers.Dense(2), layers.Lambda(route, lambda shape: shape)
    return training((3,), *stack), normal(2, 3), normal(2, 2)


IDS = np.array([[1, 2], [3, 0]])
STEPS = {
    "lookup": lambda: (
        training(
            (2,), layers.IntegerLookup(vocabulary=[1, 2]), layers.Embedding(3, 2), dtype="int64"
        ),
        *(IDS, normal(2, 2, 2)),
    ),
    "callback": lambda: (training((3,), layers.Dense(2), Callback()), normal(2, 3), normal(2, 2)),
    "mask": lambda: (
        training((3,), layers.Dense(2), loss=_masked_loss),
        normal(2, 3),
        normal(2, 2),
    ),
    "loop": lambda: (training((3, 2), layers.SimpleRNN(2)), normal(2, 3, 2), normal(2, 2)),
    "cuDNN": lambda: (training((3, 2), layers.LSTM(2)), normal(2, 3, 2), normal(2, 2)),
    "loss scaling": _loss_scaling,
    "replicas": _replicas,
    "bicubic": lambda: _resizing("bicubic"),
    "nearest": lambda: _resizing("nearest"),
    "sparse product": _sparse_product,
    "experts": _experts,
}


@needs_gpu_kernels
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kind", STEPS)
def test_each_op_of_each_form_has_a_kernel(kind, deterministic, monkeypatch):
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr("keras_xla_guard._diagnose.target.is_present", lambda device: True)
    keras.utils.set_random_seed(0)
    step, *inputs = STEPS[kind]()
    tf_internals.set_deterministic(deterministic)
    planned = Planned(step, *inputs)
    monkeypatch.undo()
    for region in planned.regions:
        for node in region.lowered.graph.walk():
            assert kernels.has_xla_kernel(node, "GPU") or node.op == "ListDiff", node
    if deterministic:
        for region in planned.regions:
            hlo = compiler_ir(region, made_up(planned, region), "hlo", "GPU")
            assert not re.search(r"= b?f\d+\S* (select-and-)?scatter\(", hlo)
    for layout in {planned.executable.layout, Layout.GATED}:
        program = dataclasses.replace(planned.executable, layout=layout).program
        for function in [program.function, *program.function._calls]:
            written = () if function.definition.form.is_compiled else function.definition.nodes
            for node in (function.definition.nodes[name] for name in written):
                # TensorFlow finds a device for an op that names none.
                devices = [device_type(node.device)] if node.device else ["GPU", "CPU"]
                assert any(kernels.has_plain_kernel(node, each) for each in devices), node
    assert planned.regions


def made_up(planned, region):
    return [
        planned.known[v] if v in planned.known else tf.ones(_sized(v.shape), v.dtype)
        for v in region.inputs
    ]


def _sized(shape):
    return [2 if size is None else size for size in shape] if shape.rank is not None else []


def test_the_flag_is_worked_out_once_however_many_variables_wait_for_it():
    def optimized_lines(count):
        variables = [tf.Variable(tf.ones(5000 + each)) for each in range(count)]

        def step(x):
            for variable in variables:
                variable.assign_sub(tf.sin(variable * x))
            return tf.cos(x)

        (hlo,) = Planned(step, 0.5, device=CPU).hlo("CPU", "optimized_hlo")
        return hlo.count("\n")

    assert optimized_lines(32) < 5 * optimized_lines(8)


def test_the_pooling_rewrite_is_one_side_of_a_race_on_a_gpu():
    step = training((6, 6, 1), layers.Conv2D(2, 3), layers.MaxPooling2D())
    planned = Planned(step, normal(2, 6, 6, 1), normal(2, 2, 2, 2))
    assert " select-and-scatter(" not in planned.hlo()[0]
    assert Family.SPEED_PASSES in families.first_guess(planned.prepared, True)[1]
    policy = dataclasses.replace(planned.executable.policy, uses_speed_passes=False)
    planned.regions = list(compile_step(planned.prepared, policy).regions.values())
    assert " select-and-scatter(" in planned.hlo()[0]


def test_a_gpus_form_of_a_loop_has_known_trip_counts_and_plains_results():
    step = training((5, 2), layers.LSTM(2, use_cudnn=False))
    planned = Planned(step, normal(2, 5, 2), normal(2, 2))
    (hlo,) = planned.hlo("CPU", "optimized_hlo")
    assert hlo.count('"known_trip_count":{"n":"5"}') == 2
    (region,) = planned.regions
    inputs, reference = planned.inputs(region), Reference.of(region)
    on_the_cpu = launcher(region.xla, CPU)

    def digests(call):
        return try_out(call, inputs, reference.written_dtypes)[1]

    actual = digests(lambda given: on_the_cpu(region.xla_inputs(given))[:-1])
    assert not disagreements(digests(region.plain), actual, reference.precision)
