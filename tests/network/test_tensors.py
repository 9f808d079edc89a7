"""The reader and writer of KServe messages, against tritonclient and against damage."""

import json
import random

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from mpd.errors import MPDError
from mpd.network.tensors import HEADER, read_message, write_message

SHAPES = array_shapes(max_dims=3, max_side=4)
TENSORS = st.one_of(
    st.tuples(st.just("BYTES"), arrays(object, SHAPES, elements=st.binary(max_size=9))),
    st.tuples(st.just("INT64"), arrays(np.int64, SHAPES)),
    st.tuples(st.just("BOOL"), arrays(bool, SHAPES)),
    st.tuples(st.just("FP32"), arrays(np.float32, SHAPES, elements=st.floats(allow_nan=False, width=32))),
)
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**64,
    1e400,
    1.5,
    "",
    "BYTES",
    "FP32",
    "\ud800",
    [],
    [[]],
    {},
    [2**40, 0],
    [-1],
]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(TENSORS, min_size=1, max_size=3), st.data())
def test_tritonclient_and_we_read_each_other(given_tensors, data):
    expected = {f"t{index}": values for index, (_, values) in enumerate(given_tensors)}
    binary = [name for name, values in expected.items() if values.dtype == object or data.draw(st.booleans())]
    inputs = [
        triton.InferInput(name, list(values.shape), kind).set_data_from_numpy(values, name in binary)
        for name, (kind, values) in zip(expected, given_tensors, strict=True)
    ]
    body, size = triton.InferenceServerClient.generate_request_body(inputs)
    _, ours = read_message(body, size and str(size), "inputs")
    body, headers = write_message({}, "outputs", expected, binary)
    theirs = triton.InferenceServerClient.parse_response_body(body, header_length=headers.get(HEADER))
    for name, values in expected.items():
        assert ours[name].tolist() == theirs.as_numpy(name).tolist() == values.tolist()


def test_json_data_may_be_nested_or_flat():
    for data in [["a"], ["猫"]], ["a", "猫"]:
        body = json.dumps({"inputs": [{"name": "t", "datatype": "BYTES", "shape": [2, 1], "data": data}]})
        assert read_message(body.encode(), None, "inputs")[1]["t"].tolist() == [[b"a"], ["猫".encode()]]


@pytest.mark.parametrize(
    ("shape", "blob", "cause"),
    [
        ([1, 1], b"\xff\xff\xff\xffa", "does not fit"),
        ([2, 1], b"\1\0\0\0a", "does not fit"),
        ([1, 1], b"\1\0\0\0a\1\0\0\0b", "does not fit"),
        ([1, 1], b"\0\0", "does not fit"),
        ([10**9, 1], b"", "shape"),
        ([0, 2**62], b"", "shape"),
    ],
)
def test_lengths_that_lie_are_refused(shape, blob, cause):
    entry = {"name": "t", "datatype": "BYTES", "shape": shape, "parameters": {"binary_data_size": len(blob)}}
    head = json.dumps({"inputs": [entry]}).encode()
    with pytest.raises(MPDError, match=cause):
        read_message(head + blob, str(len(head)), "inputs")


def test_deep_nesting_is_refused():
    with pytest.raises(MPDError, match="not JSON"):
        read_message(b"[" * 200_000, None, "inputs")


def damaged(tensors, rng):
    """A valid request with a field replaced, bytes changed or its header wrong: the body and the header."""
    body, headers = write_message({"id": "7"}, "inputs", tensors, [n for n in tensors if rng.random() < 0.8])
    size = int(headers.get(HEADER, len(body)))
    message, blob = json.loads(body[:size]), bytearray(body[size:])
    entry, kind = rng.choice(message["inputs"]), rng.randrange(8)
    if kind == 0:
        message[rng.choice(["inputs", "outputs", "parameters", "id"])] = rng.choice([*ODD, [{"name": []}]])
    elif kind == 1:
        entry[rng.choice([*entry, "data"])] = rng.choice(ODD)
    elif kind == 2:
        values = rng.choice([entry["shape"], entry.get("data") or entry["shape"]])
        values[rng.randrange(len(values))] = rng.choice(ODD)
    elif kind == 3:
        entry["parameters"] = {"binary_data_size": rng.choice([*ODD, rng.randrange(60)])}
    elif kind < 6 and blob:
        blob[rng.randrange(len(blob))] = rng.choice([0, 1, 255, rng.randrange(256)])
    head = json.dumps(message).encode()
    body, header = bytearray(head + blob), str(len(head))
    if kind == 6:
        start = rng.randrange(len(body))
        body[start : start + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
    elif kind == 7:
        header = rng.choice(["", "-1", "0", "1e3", "9" * 5000, str(rng.randrange(len(body) + 9))])
    return bytes(body), header


@pytest.mark.slow
def test_damaged_messages_are_read_or_refused():
    tensors = {
        "text": np.array([[b"rain"], [b""], ["猫".encode()]], object),
        "ids": np.arange(4).reshape(2, 2),
        "states": np.ones(3, np.float32),
    }
    rng, read, refused = random.Random(0), 0, 0
    for _ in range(20_000):
        try:
            message, found = read_message(*damaged(tensors, rng), "inputs")
        except MPDError:
            refused += 1
            continue
        assert [list(values.shape) for values in found.values()] == [e["shape"] for e in message["inputs"]]
        read += 1
    assert min(read, refused) > 2000
