from tests.stream.conftest import rows  # noqa: F401
