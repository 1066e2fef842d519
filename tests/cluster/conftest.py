import pytest

from tests.cluster.servers import other_server


@pytest.fixture
def other_s3(s3_endpoint, s3_bucket, tmp_path, monkeypatch):
    """The server at which this process and its children now find `s3_bucket`."""
    with other_server(s3_endpoint, tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(server.certificate))
        yield server
