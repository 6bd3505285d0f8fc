import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras  # noqa: E402
import pytest  # noqa: E402
import tensorflow as tf  # noqa: E402
from support import forget_this_process  # noqa: E402

from keras_xla_guard._build.region import Region  # noqa: E402
from keras_xla_guard._compat import tf_internals  # noqa: E402
from keras_xla_guard._rewrite import registry  # noqa: E402

# Before any op runs: the tests of placement and of tf.distribute need several devices.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    tf_internals.set_deterministic(False)
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture
def determinism():
    tf.config.experimental.enable_op_determinism()


@pytest.fixture(autouse=True)
def _no_memory_of_other_tests():
    forget_this_process()


@pytest.fixture
def compiled_nodes(monkeypatch):
    """All the nodes that XLA is given."""
    seen, run = [], Region.with_cached_code

    def spy(self, call):
        seen.extend(self.lowered.graph.walk())
        return run(self, call)

    monkeypatch.setattr(Region, "with_cached_code", spy)
    return seen


@pytest.fixture
def miscompile(monkeypatch):
    """Makes XLA compute `function` wherever the graph has `op`."""
    registry._load_rules()

    def install(op, function):
        wrong = registry.Rule(function, "", lambda site: True, None)
        monkeypatch.setitem(registry._RULES, op, [wrong])

    return install
