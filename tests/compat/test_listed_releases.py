"""The tests run on listed releases. On others they would not reach the private names at all."""

import pytest

from keras_xla_guard._compat import releases


@pytest.mark.core
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_the_installed_releases_are_listed(package):
    pytest.importorskip(package)
    assert not releases.untested(package), "`make add-release` tests a release, and lists it."
