"""Which tests are run when. Each test is in exactly one of the first three tiers.

quick      `make test`: the core and PyTorch. It needs one environment, and nothing but Python.
slow       Other frameworks, an S3 server, a browser, root, a compiler, the model hub, or just more time.
docker     The tests that are marked `docker`.
versions   The tests that are run again on the oldest and the newest PyTorch.
"""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

import pytest

from tests.support import REPOSITORY

NAMES = ("quick", "slow", "docker", "versions")

# Each entry is the beginning of a test's id, less `tests/`.
_CAPTURE = (
    "pytorch/",
    "hooks/test_pytorch.py",
    "diagnosis/test_probes.py",
    "containers/test_versions.py",
    "profiling/test_time.py::test_phases",
    "profiling/test_time.py::test_a_slow_loader",
)
_QUICK = (
    *_CAPTURE,
    "cluster/test_launches.py",
    "cluster/test_source.py",
    "containers/test_contract.py",
    "containers/test_failures.py",
    "core/",
    "diagnosis/test_rules.py",
    "diagnosis/test_verdict.py",
    "diagnosis/test_without_probes.py",
    "diff/test_comparing.py",
    "docs/test_links.py",
    "docs/test_names.py",
    "docs/test_pages.py",
    "golden/",
    "injector/",
    "metrics/test_placement.py",
    "metrics/test_rules.py",
    "old_trials/test_reading.py",
    "profiling/test_machine_rules.py",
    "report/test_content.py",
    "rules/",
    "trials/",
)
#: Lightning, Transformers or a C++ compiler, which neither the quick tier nor the other versions have.
_NEED_MORE = (
    "diagnosis/test_probes.py::test_under_lightning",
    "pytorch/test_compile.py",
    "pytorch/test_libraries.py",
)
#: Their scripts use what the oldest PyTorch lacks, with or without us: FSDP2, fused or float16 kernels on the CPU,
#: swapping a tensor that a graph holds, recompiling when an attribute changes, and a device written in Python.
#: These may be anywhere in an id.
_NOT_ON_THE_OLDEST = (
    "test_device_path",
    "test_under_fsdp",
    "test_fsdp_",
    "test_sharded_tensors",
    "scaler_with_fused_adam",
    "half_precision_adam",
    "test_probes_change_nothing",
    "test_in_compiled_code",
)
IS_OLDEST = metadata.version("torch").startswith("2.3.")
_TAKE_LONG = ("pytorch/test_distributed.py",)


def may_hold(tier: str, file: Path) -> bool:
    """Whether a test file has to be imported to find the tier's tests."""
    name = file.relative_to(REPOSITORY / "tests").as_posix()
    entries = {"quick": _QUICK, "versions": _CAPTURE}.get(tier, ("",))
    return any(name.startswith(entry.partition("::")[0]) for entry in entries)


def tiers_of(test: pytest.Item) -> set[str]:
    name = test.nodeid.removeprefix("tests/")
    if test.get_closest_marker("docker"):
        return {"docker"}
    if name.startswith(_NEED_MORE) or _uses_s3(test):
        return {"slow"}
    tiers = {"quick" if name.startswith(_QUICK) and not name.startswith(_TAKE_LONG) else "slow"}
    is_impossible = IS_OLDEST and any(part in name for part in _NOT_ON_THE_OLDEST)
    return tiers | {"versions"} if name.startswith(_CAPTURE) and not is_impossible else tiers


def _uses_s3(test: pytest.Item) -> bool:
    """A fixture that serves both a folder and a bucket asks for the server only when its parameter is "s3"."""
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
    return "s3_endpoint" in test.fixturenames or any(isinstance(one, str) and one == "s3" for one in parameters)
