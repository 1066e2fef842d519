from tests.pytorch.conftest import fork_server, forked, fresh  # noqa: F401
