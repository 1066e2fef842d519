"""Regions, other servers, and the number of requests."""

from __future__ import annotations

import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tensortap.containers.contract.transfer import download
from tensortap.core import upload
from tensortap.core.errors import StoreError
from tensortap.core.format import keys, markers
from tensortap.core.stores import FolderStore, open_store, s3
from tensortap.injector.recording import writer
from tensortap.sdk.backends.docker.credentials import aws_variables
from tests.support import wait_for


@pytest.mark.parametrize(
    ("name", "value", "endpoint"),
    [
        ("AWS_REGION", "cn-north-1", "https://s3.cn-north-1.amazonaws.com.cn"),
        ("TRAINING_JOB_ARN", "arn:aws:sagemaker:eu-south-1:1:training-job/a", "https://s3.eu-south-1.amazonaws.com"),
    ],
)
def test_a_job_with_no_default_region_uses_its_own(monkeypatch, name, value, endpoint) -> None:
    """No request is sent."""
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv(name, value)
    client = open_store("s3://bucket")._client
    assert (client.meta.endpoint_url, client.meta.config.request_checksum_calculation) == (endpoint, "when_supported")


def test_another_server_gets_checksum_trailers_only_if_they_are_asked_for(other_s3, s3_bucket, monkeypatch) -> None:
    monkeypatch.setattr(s3, "_MULTIPART_FROM", 0)
    store = open_store(s3_bucket)
    store.put("small", b"data")
    store.put_file("large", __file__)
    assert (store.read("small"), store.read("large")) == (b"data", Path(__file__).read_bytes())
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with pytest.raises(StoreError):
        open_store(s3_bucket, retries=False).put("small", b"data")


def test_a_download_that_stalls_is_tried_again(other_s3, s3_bucket, monkeypatch) -> None:
    open_store(s3_bucket).put("key", b"data")
    monkeypatch.setattr(s3, "_READ_SECONDS", 2)
    other_s3.stalls = 1
    assert (open_store(s3_bucket).read("key"), other_s3.stalls) == (b"data", 0)


def test_a_channel_of_one_object_lists_only_that_key(other_s3, s3_bucket, tmp_path) -> None:
    for key in ("train.csv", "test.csv", "images/1"):
        open_store(s3_bucket).put(key, key.encode())
    (path,) = download(f"{s3_bucket}/train.csv", tmp_path / "channel")
    assert path.read_text() == "train.csv"
    listings = [path for _, path in other_s3.requests if "list-type" in path]
    assert listings
    assert all("prefix=train.csv" in path for path in listings)


def test_a_container_gets_the_settings_of_the_users_profile(tmp_path, monkeypatch) -> None:
    """No request is sent."""
    endpoint = "https://bucket.vpce-1.s3.us-east-1.vpce.amazonaws.com"
    settings = "request_checksum_calculation = when_required\ns3 =\n  addressing_style = path"
    (tmp_path / "own").write_text(f"[default]\n{settings}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "own"))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
    with aws_variables(tmp_path) as variables:
        assert variables["AWS_ENDPOINT_URL_S3"] == endpoint
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    config = open_store("s3://bucket")._client.meta.config
    assert (config.request_checksum_calculation, config.s3["addressing_style"]) == ("when_required", "path")


def test_of_an_hours_heartbeats_a_quarter_are_uploaded_and_the_job_never_looks_lost(tmp_path) -> None:
    spool = FolderStore(str(tmp_path / "spool"))
    remote = FolderStore(str(tmp_path / "remote"))
    stream = keys.Stream.new(keys.new_token(), "host")
    spool.put(stream.start_key, b"{}")
    uploader = upload.Uploader(spool, remote, stream.__eq__, pytest.fail)
    uploaded = set()
    for seconds in range(5, 3601, 5):
        spool.put(key := f"{keys.INDEX}/{stream}.alive-{stream.started + 1000 * seconds}", b"")
        uploader.sync()
        spool.delete(key)
        (listing,) = keys.parse_index(remote.list(keys.INDEX))
        assert stream.started / 1000 + seconds - listing.last_seen < markers.LOST_AFTER_SECONDS / 2
        uploaded.add(listing.beat)
    assert len(uploaded - {None}) == 180


def test_a_trial_for_s3_is_flushed_half_as_often_and_still_within_five_seconds(monkeypatch) -> None:
    assert writer.FLUSH_SECONDS * writer._SLOWER_FOR_S3 + upload._ROUND_SECONDS < 5
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.05)
    flushes = []
    idle = dict.fromkeys(("open", "measure", "close", "finish_upload"), lambda *_: None)
    running = writer.Writer(SimpleNamespace(**idle, goes_to_s3=True, flush=lambda: flushes.append(time.monotonic())), 1)
    wait_for(lambda: len(flushes) > 10, "ten flushes")
    running.close("completed", "")
    assert flushes[10] - flushes[0] > 0.8
