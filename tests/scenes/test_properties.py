import os
import re
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scene.readers import colmap
from tests.support.parsers import TARGETS, Target
from tests.support.scenes import make_scene

EXAMPLES = int(os.environ.get("SPLATWRIGHT_EXAMPLES", "40"))
seeded = settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)

ODD_NUMBERS = b"0 -1 1e15 1e-6 1e-320 1e308 -1e308 1e999 NaN Infinity 65535 18446744073709551615"
ODD_VALUES = rb'null true [] {} [[1]] "" "x" "\ud800" "\u0000" "/" ".." FISHEYE "EQUIRECTANGULAR"'
ODD_WORDS = st.sampled_from(ODD_NUMBERS.split() + ODD_VALUES.split())
ODD_BYTES = st.one_of(
    st.binary(max_size=9),
    st.floats().map(struct.Struct("<d").pack),
    st.integers(0, 2**64 - 1).map(struct.Struct("<Q").pack),
)


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_file_loads_or_raises_our_error(tmp_path, name):
    target, binary = Target(tmp_path, name), name.endswith((".bin", ".png"))
    values = list(re.finditer(rb'"[^"]*"|[\w.+-]+', target.sample))

    @seeded
    @given(st.data())
    def check(data):
        damaged = bytearray(target.sample)
        if binary:
            for _ in range(data.draw(st.integers(1, 3))):
                start, new = data.draw(st.integers(0, len(damaged))), data.draw(ODD_BYTES)
                damaged[start : start + len(new)] = new
        else:
            chosen = data.draw(st.sets(st.integers(0, len(values) - 1), min_size=1, max_size=3))
            for index in sorted(chosen, reverse=True):
                damaged[slice(*values[index].span())] = data.draw(ODD_WORDS)
        cut = data.draw(st.none() | st.none() | st.integers(0, len(damaged)))
        for whole in (False, True):
            target.feed(bytes(damaged[:cut]), whole)

    check()


@pytest.mark.parametrize("binary", [False, True])
def test_a_model_reads_back_as_written(tmp_path, binary):
    tiny = make_scene(views=2, width=2, height=2)
    coordinates = st.tuples(*[st.floats(-1e7, 1e7)] * 3)

    @seeded
    @given(st.lists(coordinates, max_size=5), coordinates, st.text("a1 .,;#-한é", max_size=12))
    def check(points, position, name):
        tiny.points = np.reshape(points, (-1, 3))
        tiny.colors = np.arange(tiny.points.size).reshape(-1, 3)
        photo = tiny.photos[1]
        photo.position, photo.name = np.array(position), f"1{name}.jpg"
        tiny.write_model(tmp_path, binary)
        shot, read = (
            colmap.read_model(tmp_path, tmp_path).shots[1],
            colmap.read_points(tmp_path, []),
        )
        assert shot.name == photo.name and np.allclose(shot.rotation, photo.rotation)
        assert np.allclose(shot.position, position, rtol=0, atol=1e-7)
        assert np.array_equal(read.xyz, tiny.points) and np.array_equal(read.rgb, tiny.colors)

    check()
