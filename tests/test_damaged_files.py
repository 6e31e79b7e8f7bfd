import re
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.targets import TARGETS, seeded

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
    target = TARGETS[name](tmp_path, name)
    binary = not target.sample.isascii()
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
