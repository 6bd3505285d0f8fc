import pytest
import tensorflow as tf
from support import assert_compiles_whole, ids, normal, run_both, with_gradient


@pytest.mark.core
@pytest.mark.parametrize(
    "shape, window, stride",
    [((2, 9, 12, 3), (5, 4), 1), ((1, 2, 14, 2), 11, (2, 3)), ((1, 5, 4, 6, 2), 3, 2)],
)
def test_same_padding_reaches_xla_as_valid_padding(shape, window, stride, compiled_nodes):
    pool = with_gradient(lambda x: tf.nn.avg_pool(x, window, stride, "SAME"))
    signature = [tf.TensorSpec([None] * (len(shape) - 1) + [shape[-1]])]
    assert_compiles_whole(pool, normal(*shape), signature=signature)
    paddings = [node.attrs["padding"].s for node in compiled_nodes if "AvgPool" in node.op]
    assert set(paddings) == {b"VALID"}


def test_a_window_wider_than_the_image_keeps_the_gradient_of_plain():
    pool = with_gradient(lambda x: tf.nn.avg_pool(x, 11, (2, 3), "SAME"))
    assert "wrong-result" not in ids(run_both(pool, normal(1, 7, 10, 2)))
