import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors import safe_open

from tensortap.core.errors import FormatError
from tensortap.core.format.keys import Stream, parse_index
from tensortap.core.format.segment import Column, Contents, merge_segments, read_column, read_segment, write_segment
from tensortap.core.format.tensors import LOCATION_FIELDS, HostTensor, read_tensor, write_tensors
from tensortap.core.statistics import STATISTICS, derive, fields_of, groups_for, merge_shards, summarize
from tensortap.core.stores import FolderStore

SEEDED = settings(derandomize=True, deadline=None, max_examples=80)
STREAM = Stream.new("0123abcd", "worker")
DTYPES = st.sampled_from(["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=4))
COLUMNS = [Column("a", "float32", 0, ("value",)), Column("b/é", "float32", 1, ("dead_units", "saturated"))]


@SEEDED
@given(named=st.dictionaries(st.text(min_size=1, max_size=5), ARRAYS, min_size=1, max_size=4))
def test_tensors_come_back_from_one_range_each_and_from_the_safetensors_library(tmp_path_factory, named):
    store = FolderStore(str(tmp_path_factory.mktemp("tensors")))
    locations = write_tensors(store, "file", 1, {name: HostTensor(x.dtype.name, x) for name, x in named.items()})
    with safe_open(store.path("file"), "numpy") as library:
        for (name, x), location in zip(named.items(), locations, strict=True):
            ours = read_tensor(store, "file", x.dtype.name, x.shape, dict(zip(LOCATION_FIELDS, location, strict=True)))
            for found in (ours, library.get_tensor(name)):
                assert (found.dtype, found.shape, found.tobytes()) == (x.dtype, x.shape, x.tobytes())


def test_every_flipped_bit_of_a_tensor_is_caught(tmp_path):
    store, x = FolderStore(str(tmp_path)), np.arange(-5, 6, dtype=np.int16)
    location = dict(
        zip(LOCATION_FIELDS, write_tensors(store, "file", 1, {"x": HostTensor("int16", x)})[0], strict=True)
    )
    whole = store.read("file")
    for bit in range(8 * x.nbytes):
        damaged = bytearray(whole)
        damaged[location["offset"] + bit // 8] ^= 1 << bit % 8
        store.put("file", bytes(damaged))
        with pytest.raises(FormatError, match="file is damaged"):
            read_tensor(store, "file", "int16", x.shape, location)
    store.put("file", whole[:-1])
    with pytest.raises(FormatError, match="cut short"):
        read_tensor(store, "file", "int16", x.shape, location)


def write(store, number, rows):
    tables = {
        column: np.tile([1.0, *[number] * (column.width - 1)], (count, 1))
        for column, count in zip(COLUMNS, rows, strict=True)
        if count
    }
    contents = Contents(
        np.array([[1.0, *[number] * 4]]), events=[{"type": "note", "step": number}], progress={"TRAIN": number}
    )
    return write_segment(store, STREAM, number, contents, {column: table.tobytes() for column, table in tables.items()})


@SEEDED
@given(rows=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=6))
def test_a_merged_segment_holds_just_what_its_parts_held(tmp_path_factory, rows):
    store = FolderStore(str(tmp_path_factory.mktemp("segments")))
    key = merge_segments(store, [write(store, number, counts) for number, counts in enumerate(rows)])
    segment = read_segment(store, key)
    assert list(store.list("index")) == [str(key)]
    assert (
        [event["step"] for event in segment.contents.events]
        == segment.contents.steps[:, 1].tolist()
        == list(range(len(rows)))
    )
    for at, column in enumerate(COLUMNS):
        found = read_column(store, segment, column)[:, -1].tolist() if column in segment.blocks else []
        assert found == [number for number, counts in enumerate(rows) for _ in range(counts[at])]
    with safe_open(store.path(str(key)), "numpy") as library:
        np.testing.assert_array_equal(library.get_tensor("steps"), segment.contents.steps)


def test_a_crash_in_the_middle_of_a_merge_doubles_nothing(tmp_path):
    store = FolderStore(str(tmp_path))
    keys = [write(store, number, (1, 1)) for number in range(4)]
    left_over = store.read(str(keys[1]))
    merged = merge_segments(store, keys[:3])
    store.put(str(keys[1]), left_over)
    (listing,) = parse_index(store.list("index"))
    assert (listing.segments, listing.superseded) == ([merged, keys[3]], [str(keys[1])])


def test_a_damaged_segment_is_not_merged(tmp_path):
    store = FolderStore(str(tmp_path))
    keys = [write(store, number, (1, 1)) for number in range(2)]
    store.put(str(keys[0]), store.read(str(keys[0]))[:-1] + b"\1")
    with pytest.raises(FormatError, match="b/é fails its checksum"):
        merge_segments(store, keys)
    assert list(store.list("index")) == list(map(str, keys))


BY_NUMPY = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "std": np.std,
    "variance": np.var,
    "sum": np.sum,
    "prod": np.prod,
}
BY_NUMPY |= {"l1": lambda x: np.linalg.norm(x, 1), "l2": np.linalg.norm}
BY_NUMPY |= {f"abs_{name}": lambda x, compute=compute: compute(np.abs(x)) for name, compute in BY_NUMPY.items()}
BY_NUMPY |= {
    "nan_count": lambda x: np.isnan(x).sum(),
    "inf_count": lambda x: np.isinf(x).sum(),
    "zero_count": lambda x: (x == 0).sum(),
}


@SEEDED
@given(
    values=st.lists(st.floats(-99, 99, width=16) | st.sampled_from([0.0, np.nan, np.inf]), min_size=1, max_size=9),
    cuts=st.lists(st.integers(0, 9), max_size=3),
)
def test_statistics_merged_from_shards_are_numpys_of_the_whole(values, cuts):
    x, groups = np.array(values), groups_for(BY_NUMPY)
    names = (*fields_of(groups), "count")
    shards = [
        dict(zip(names, np.array([[*summarize(part, groups), part.size]]).T, strict=True))
        for part in np.split(x, sorted(cuts))
    ]
    whole = merge_shards(shards)
    assert BY_NUMPY.keys() <= STATISTICS.keys()
    with np.errstate(all="ignore"):
        for name, compute in BY_NUMPY.items():
            np.testing.assert_allclose(derive(name, whole)[0], compute(x), atol=1e-9, err_msg=name)
