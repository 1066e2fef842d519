from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture(params=["v2", "v3"])
def version(request):
    return request.param


def extra_of(version):
    return {"v2": "sagemaker-v2", "v3": "sagemaker"}[version]


def quiet_sdk(folder):
    """The variables that turn the SDK's telemetry off."""
    config = folder / "sagemaker.yaml"
    config.write_text("{SchemaVersion: '1.0', SageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}}")
    return {"SAGEMAKER_USER_CONFIG_OVERRIDE": str(config), "SAGEMAKER_SUPPRESS_V2_WARNING": "1"}
