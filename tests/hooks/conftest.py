from tests.frameworks.conftest import shared
from tests.pytorch.conftest import fork_server, forked, fresh

__all__ = ["fork_server", "forked", "fresh", "shared"]
