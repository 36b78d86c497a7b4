from hypothesis import given
from hypothesis import strategies as st

from memplane.kvpool.tiers.allocator import Allocator

SLABS = [40, 25]


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 12)), max_size=80))
def test_slots_never_overlap_and_all_the_room_comes_back(history):
    allocator, held = Allocator(SLABS), []
    for frees, size in history:
        if frees and held:
            allocator.free(*held.pop(size % len(held)))
        elif place := allocator.allocate(size):
            held.append((*place, size))
        units = [(slab, unit) for slab, offset, length in held for unit in range(offset, offset + length)]
        assert len(set(units)) == len(units)
        assert all(unit < SLABS[slab] for slab, unit in units)
    for slot in held:
        allocator.free(*slot)
    assert [allocator.allocate(size) for size in (*SLABS, 1)] == [(0, 0), (1, 0), None]
