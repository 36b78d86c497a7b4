"""`memplane pool`, with no engine."""

import os
import signal
import socket
import stat
import tempfile
from pathlib import Path

import pytest
from stock_vllm import running_pool
from waiting import until

from memplane.cli.output import CommandError
from memplane.cli.pool import pool_config, run_pool, vllm_options
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.messages import ShardIdentity
from memplane.kvpool.process import Process
from memplane.kvpool.unnamed_slab import PoolSlab


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # A socket's path must be short.
        yield Path(name)


def refusal(path, file=None, dram=None, disks=()):
    with pytest.raises(CommandError) as error:
        run_pool(file, dram, disks, path)
    return str(error.value)


def test_a_file_and_the_options_say_the_same(folder):
    file = folder / "memplane.yaml"
    file.write_text("http: {port: 9000}\npool:\n  dram: 32MiB\n  disks: [{path: a=b, capacity: 1GiB}]\n")
    assert pool_config(file, None, []) == pool_config(None, "32MiB", [f"{folder}/a=b=1GiB"])
    assert pool_config(None, None, []) == PoolConfig()


def test_the_option_names_the_codec_and_leaves_room_on_a_gpu():
    words = vllm_options(PoolConfig(codec="fp8"), Path("/a"), on_gpu=True)
    assert ('"codec":"fp8"' in words[1], words[2]) == (True, "--worker-extension-cls")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"dram": "16"}, "too small"),
        ({"dram": "200TiB"}, "of /dev/shm, which has"),
        ({"disks": ["/mnt/kv"]}, "needs a folder and a size"),
        ({"dram": "16MiB", "disks": ["/dev/null/kv=1GiB"]}, "/dev/null/kv"),
        ({"file": Path("absent.yaml")}, "cannot be read"),
        ({"file": Path("a.yaml"), "dram": "1GiB"}, "either a file"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(folder, given, words):
    assert words in refusal(folder / "pool.sock", **given)


def test_a_socket_goes_only_where_it_is_private_and_displaces_nothing(folder):
    (folder / "notes").write_text("mine")
    assert "is not a socket" in refusal(folder / "notes")
    assert "too long" in refusal(folder / ("x" * 108))
    with socket.create_server(str(folder / "other"), family=socket.AF_UNIX):
        assert "Another program" in refusal(folder / "other")
    assert (folder / "other").is_socket()
    assert (folder / "notes").read_text() == "mine"
    folder.chmod(0o1777)
    assert "Another user can write" in refusal(folder / "pool.sock")
    with pytest.raises(ConnectionError, match="Another user can write"):
        PoolSlab(str(folder / "pool.sock")).map()


@pytest.mark.slow
def test_it_stops_though_the_shared_tier_hangs(folder):
    os.mkfifo(folder / "catalogue")
    file = folder / "memplane.yaml"
    file.write_text(f"pool: {{dram: 16MiB, shared: {{url: {folder}, capacity: 1GiB}}}}")
    with running_pool(str(file)) as pool:
        until(lambda: list(folder.glob("identity-*")))
        assert "Traceback" not in pool.stop()
        assert (pool.process.returncode, os.path.lexists(pool.socket)) == (0, False)


@pytest.mark.slow
def test_its_socket_and_memory_are_its_owners_and_it_leaves_neither_behind(monkeypatch):
    with running_pool("--dram", "16MiB") as pool:
        assert stat.S_IMODE(pool.socket.stat().st_mode) == 0o600
        links = Path(f"/proc/{pool.process.pid}/fd").iterdir()
        slabs = [link.stat() for link in links if str(link.readlink()).startswith("/dev/shm/")]
        assert {(stat.S_IMODE(slab.st_mode), slab.st_nlink, slab.st_blocks * 512) for slab in slabs} == {
            (0o600, 0, 16 << 20)
        }
        source = PoolSlab(str(pool.socket))
        first = source.map()
        assert len(first.buffers[0]) == 16 << 20
        assert "Another pool is running" in refusal(pool.socket)

        pool.stop(signal.SIGKILL)
        with pytest.raises(ConnectionError, match="does not answer"):
            source.map()
        pool.start()
        assert source.map().epoch != first.epoch
        # From another namespace of process ids, the pool's id is some other process's.
        monkeypatch.setattr(source, "_identify", lambda: ShardIdentity("", Process(pool.process.pid, 0)))
        with pytest.raises(ConnectionError, match="out of reach"):
            source.map()

        assert "Traceback" not in pool.stop(signal.SIGINT)
        assert (pool.process.returncode, os.path.lexists(pool.socket)) == (0, False)
