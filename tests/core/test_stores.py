"""One contract for every store."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tensortap.core.errors import ConfigError, ObjectMissing, StoreError
from tensortap.core.stores import FolderStore, Store, open_store


@pytest.fixture(params=["folder", "s3"])
def store(request: pytest.FixtureRequest, tmp_path: Path) -> Store:
    root = tmp_path if request.param == "folder" else request.getfixturevalue("s3_bucket")
    return open_store(f"{root}/runs/one/")


@pytest.mark.parametrize("data", [b"", b"gradient"])
def test_a_range_reads_like_a_slice(store: Store, data: bytes) -> None:
    store.put("a/b", data)
    for start, stop in [(0, None), (4, 8), (4, None), (0, 1), (6, 99), (8, None), (99, 200), (3, 3), (5, 2)]:
        assert store.read("a/b", start, stop) == data[start:stop], (start, stop)


def test_a_missing_object_is_named(store: Store) -> None:
    store.put("a/b", b"1")
    for key in ("a/c", "nowhere/at/all"):
        with pytest.raises(ObjectMissing, match=f"{store.location}/{key} does not exist"):
            store.read(key)


def test_listing_gives_sorted_keys_and_sizes_of_one_folder(store: Store) -> None:
    for key in ("index/b", "index/deep/c", "index/a", "index2/x", "top"):
        store.put(key, key.encode())
    assert list(store.list("index").items()) == [("index/a", 7), ("index/b", 7), ("index/deep/c", 12)]
    assert list(store.list("")) == ["index/a", "index/b", "index/deep/c", "index2/x", "top"]
    assert store.list("ind") == {}
    assert store.folders() == ("index", "index2")


def test_a_store_does_not_see_a_neighbour_with_a_longer_name(store: Store) -> None:
    open_store(f"{store.location}-more").put("index/a", b"1")
    assert store.list("") == {}
    assert store.folders() == ()


def test_listing_goes_past_one_page(store: Store) -> None:
    keys = [f"index/{number:05d}" for number in range(1005)]
    store.put(keys[0], b"")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.put(key, b""), keys[1:]))
    assert list(store.list("index")) == keys


def test_keys_keep_odd_characters(store: Store) -> None:
    key = "data/it's a+b %20 é&=.bin"
    store.put(key, b"1")
    assert store.list("data") == {key: 1}
    assert store.read(key) == b"1"


def test_deleting_twice_is_no_error(store: Store) -> None:
    store.put("a/b", b"1")
    store.delete("a/b")
    store.delete("a/b")
    assert store.list("") == {}


def test_a_file_is_copied_whole(store: Store, tmp_path: Path) -> None:
    data = bytes(range(256)) * 9000
    (tmp_path / "file").write_bytes(data)
    store.put_file("copy", str(tmp_path / "file"))
    assert store.read("copy") == data
    with pytest.raises(ObjectMissing):
        store.put_file("other", str(tmp_path / "gone"))
    assert list(store.list("")) == ["copy"]


def test_a_large_file_goes_to_s3_in_parts(s3_bucket: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("tensortap.core.stores.s3._MULTIPART_FROM", 1)
    data = bytes(range(251)) * 70_000
    (tmp_path / "file").write_bytes(data)
    store = open_store(s3_bucket)
    store.put_file("copy", str(tmp_path / "file"))
    assert store.read("copy") == data


def test_a_half_written_file_is_never_seen(tmp_path: Path) -> None:
    store = FolderStore(str(tmp_path))

    def write_half() -> None:
        with store.create("index/a") as file:
            file.write(b"half")
            assert store.list("") == {}
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert list((tmp_path / "index").iterdir()) == []


def test_a_key_cannot_leave_its_folder(tmp_path: Path) -> None:
    with pytest.raises(StoreError, match="outside"):
        FolderStore(str(tmp_path / "trial")).put("../x", b"")


def test_a_missing_bucket_is_not_an_empty_store(s3_bucket: str) -> None:
    with pytest.raises(StoreError, match=r"NoSuchBucket\. Create the bucket"):
        open_store(f"{s3_bucket}-absent").list("index")


def test_a_server_that_is_down_is_named() -> None:
    with pytest.raises(StoreError, match="AWS_ENDPOINT_URL"):
        open_store("s3://bucket/run", retries=False).put("a", b"")


@pytest.mark.parametrize("path", ["s3://", "s3:///run", "gs://bucket/run"])
def test_other_addresses_are_refused(path: str) -> None:
    with pytest.raises(ConfigError, match="s3://"):
        open_store(path)


def test_a_long_range_is_read_in_parts(s3_bucket, monkeypatch):
    monkeypatch.setattr("tensortap.core.stores.s3._PART_BYTES", 7)
    (store := open_store(s3_bucket)).put("key", data := bytes(range(140)))
    assert [store.read("key", 3, 130), store.read("key", 0, 1 << 50)] == [data[3:130], data]
