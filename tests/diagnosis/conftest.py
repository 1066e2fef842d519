from tests.pytorch.conftest import fork_server, forked  # noqa: F401
