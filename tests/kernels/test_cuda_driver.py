"""The CUDA copier over a stand-in for the driver, which holds every call to the driver's own header, cuda.h."""

import ctypes
import re
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from kernel_cases import new_slab

from memplane.kernels import block_copy_cuda, cuda_driver, pinned_slab
from memplane.kernels.block_copy import slots_reference
from memplane.kernels.block_copy_cuda import CudaBlockCopier
from memplane.kernels.block_layout import BlockLayout
from memplane.kernels.cuda_driver import CudaDriver

PIECE_BYTES = 8192
NAMES = set(re.findall(r'"(cu[A-Z]\w+)"|_library\.(cu\w+)', Path(cuda_driver.__file__).read_text()))
NAMES = {quoted or called for quoted, called in NAMES}
ATTRIBUTES = {"source_order": "srcAccessOrder", "location_hints": "srcLocHint", "flags": "flags"}
FACTS = [
    "CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP",
    "CU_MEMCPY_SRC_ACCESS_ORDER_STREAM",
    "sizeof(CUmemcpyAttributes)",
    *(f"offsetof(CUmemcpyAttributes, {field})" for field in ATTRIBUTES.values()),
]


class Header:
    """What a C compiler makes of the cuda.h in Triton's wheel."""

    def __init__(self, folder):
        include = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
        # With this macro, each function is declared under the name that the library exports.
        compiler = ["cc", "-D__CUDA_API_VERSION_INTERNAL", "-w", f"-I{include}"]
        declarations = subprocess.check_output([*compiler, "-E", "-P", include / "cuda.h"], text=True)
        self.parameters = {
            name: [re.sub(r"\w+$", "", parameter.strip()).strip() for parameter in parameters.split(",")]
            for name, parameters in re.findall(r"CUresult\s+(cu\w+)\s*\(([^)]*)\)\s*;", declarations)
            if name in NAMES
        }
        types = {kind for kinds in self.parameters.values() for kind in kinds}
        facts = [*FACTS, *(f"sizeof({kind})" for kind in types | {kind.removesuffix("*") for kind in types})]
        lines = "".join(f'printf("%zu ", (size_t)({fact}));' for fact in facts)
        source = f"#include <stddef.h>\n#include <stdio.h>\n#include <cuda.h>\nint main() {{ {lines} }}"
        subprocess.run([*compiler, "-xc", "-", "-o", folder / "facts"], input=source, text=True, check=True)
        self.facts = dict(zip(facts, map(int, subprocess.check_output(folder / "facts").split()), strict=True))

    def check(self, name, arguments):
        for kind, argument in zip(self.parameters[name], arguments, strict=True):
            if hasattr(argument, "_obj"):  # From byref.
                assert kind.endswith("*"), (name, kind)
                assert ctypes.sizeof(argument._obj) == self.facts[f"sizeof({kind[:-1]})"], (name, kind)
            elif isinstance(argument, bytes):
                assert len(argument) == arguments[3].value * self.facts[f"sizeof({kind[:-1]})"], (name, kind)
            else:
                assert ctypes.sizeof(argument) == self.facts[f"sizeof({kind})"], (name, kind)


class PretendDriver:
    """Stands in for libcuda. As under WSL 2, the device sees pinned memory at other addresses than the host does."""

    def __init__(self, header):
        self.header = header
        self.called = set()
        self.pinned = {}  # By the device's address: the host's, and the size.
        self.room = np.inf
        self.on_pin = lambda: None

    def __getattr__(self, name):
        def call(*arguments):
            self.header.check(name, arguments)
            self.called.add(name)
            return getattr(type(self), f"_{name}", lambda *_: 0)(self, *arguments)

        return call

    def copy(self, target, source, size):
        ctypes.memmove(self._reach(target, size), self._reach(source, size), size)

    def _reach(self, address, size):
        for mapped, (host, length) in self.pinned.items():
            assert not host <= address < host + length, "a copy was given the host's address of pinned memory"
            if mapped <= address < mapped + length:
                assert address + size <= mapped + length, "a copy ran past what was pinned with its start"
                return host + address - mapped
        assert address < 1 << 56, "a copy was given memory that is not pinned"
        return address

    def _cuMemHostRegister_v2(self, address, size, flags):
        assert flags.value == self.header.facts[FACTS[0]]
        if len(self.pinned) >= self.room:
            return 2
        self.on_pin()
        self.pinned[(1 << 56) + 3 * address.value] = address.value, size.value

    def _cuMemHostGetDevicePointer_v2(self, mapped, address, flags):
        mapped._obj.value = (1 << 56) + 3 * address.value

    def _cuMemHostUnregister(self, address):
        del self.pinned[(1 << 56) + 3 * address.value]

    def _cuMemcpyAsync(self, target, source, size, stream):
        self.copy(target.value, source.value, size.value)

    def _cuMemcpyBatchAsync(self, targets, sources, sizes, count, attributes, *_):
        assert attributes._obj.source_order == self.header.facts[FACTS[1]]
        for run in zip(
            *(np.frombuffer(column, np.int64).tolist() for column in (targets, sources, sizes)), strict=True
        ):
            self.copy(*run)


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    return Header(tmp_path_factory.mktemp("header"))


@pytest.fixture
def driver(header, monkeypatch):
    """Streams are stand-ins too: a copy lands when it is queued."""
    driver = PretendDriver(header)
    with mock.patch.object(ctypes, "CDLL", lambda name: driver):
        device = CudaDriver(0)
    monkeypatch.setattr(block_copy_cuda, "CudaDriver", lambda index: device)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: mock.Mock(cuda_stream=1))
    monkeypatch.setattr(block_copy_cuda._Lane, "running", lambda lane, after=None: nullcontext())
    monkeypatch.setattr(CudaBlockCopier, "_time", lambda copier, lane, method: float(method != "dma"))
    monkeypatch.setattr(block_copy_cuda, "_PINNED", {})
    monkeypatch.setattr(pinned_slab, "PIECE_BYTES", PIECE_BYTES)
    return driver


def make_copier(layout="BLC"):
    """A block of 12,000 bytes lies in two pieces or three."""
    layers = torch.randn(9, 3, 1000).unbind(1) if layout == "BLC" else torch.randn(3, 9, 1000).unbind()
    return CudaBlockCopier(BlockLayout(layers)), layers


def assert_round_trip(copier, layers, slab):
    offsets, expected = [8, 12008, 6 * PIECE_BYTES - 12000], slots_reference(layers, [0, 1, 5])
    copier.store(slab, offsets, [0, 1, 5], None)
    assert np.array_equal([slab[offset:][:12000] for offset in offsets], expected)
    copier.load(slab, offsets, [2, 3, 8], None)
    assert torch.equal(slots_reference(layers, [2, 3, 8]), expected)


def test_the_attributes_of_a_copy_lie_as_in_the_header(header):
    ours = cuda_driver._CopyAttributes
    assert ctypes.sizeof(ours) == header.facts["sizeof(CUmemcpyAttributes)"]
    for name, _ in ours._fields_:
        assert getattr(ours, name).offset == header.facts[f"offsetof(CUmemcpyAttributes, {ATTRIBUTES[name]})"]


def test_every_call_matches_the_header_and_a_slab_that_cannot_be_pinned_still_works(driver, caplog):
    (copier, layers), slabs = make_copier(), [new_slab(6 * PIECE_BYTES) for _ in range(2)]
    driver.room = 8
    for slab in slabs:
        copier.attach(slab)
        assert_round_trip(copier, layers, slab)
    assert "could not be pinned" in caplog.text and len(driver.pinned) == 6
    for slab in slabs:
        copier.detach(slab)
    assert not driver.pinned
    assert driver.called == NAMES


@pytest.mark.parametrize("layout", ["BLC", "LBC"])
@pytest.mark.parametrize("winner", ["dma", "triton"])
def test_either_way_of_copying_is_given_the_addresses_that_the_device_sees(driver, layout, winner, monkeypatch):
    def copy_runs(runs, device):
        for source, target, size in zip(*(column.tolist() for column in runs), strict=True):
            driver.copy(target, source, size)

    monkeypatch.setitem(sys.modules, "memplane.kernels.copy_runs_triton", mock.Mock(copy_runs=copy_runs))
    monkeypatch.setattr(CudaBlockCopier, "_time", lambda copier, lane, method: float(method != winner))
    (copier, layers), slab = make_copier(layout), new_slab(6 * PIECE_BYTES + 4096)
    copier.attach(slab)
    assert_round_trip(copier, layers, slab)
    assert ("cuMemcpyBatchAsync" in driver.called) == (winner == "dma")
    copier.load(torch.tensor(slab), [8], [4], None)
    assert torch.equal(slots_reference(layers, [4]), slots_reference(layers, [0]))


def test_a_splices_own_copier_keeps_within_the_pieces_that_another_has_pinned(driver):
    (first, _), slab = make_copier(), new_slab(6 * PIECE_BYTES)
    first.attach(slab)
    assert_round_trip(*make_copier(), slab)


def test_a_restarted_shards_slab_is_pinned_in_pieces_with_pauses_and_holds_up_no_copy(driver, monkeypatch):
    (copier, layers), events = make_copier(), []
    kept, old, new = (new_slab(6 * PIECE_BYTES) for _ in range(3))
    monkeypatch.setattr(pinned_slab, "time", mock.Mock(perf_counter=lambda: 0, sleep=lambda _: events.append("pause")))
    copier.attach(kept)
    copier.attach(old)
    assert not events
    copier.detach(old)
    assert events == ["pause"] * 6

    def on_pin():
        events.append("pin")
        assert not copier._loads.lock.locked() and not copier._stores.lock.locked()
        assert_round_trip(copier, layers, kept)

    driver.on_pin = on_pin
    copier.attach(new)
    assert events[6:] == ["pin", "pause"] * 6
    assert_round_trip(copier, layers, new)
