import pytest

pytest.register_assert_rewrite("tests.versions.released")

from tests.versions import released  # noqa: E402


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    return released.unpack(tmp_path_factory.mktemp("released"))
