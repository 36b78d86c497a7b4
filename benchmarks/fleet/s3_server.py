"""A real S3 server, SeaweedFS, as a child process with one bucket."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from pyarrow import fs

from memplane.benchmarks.data import BenchmarkError

BUCKET = "memplane"
REGION = "us-east-1"
START_DEADLINE_S = 120.0
_PARTS = ("master", "volume", "filer", "s3")
_PORTS = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]


class S3Server(NamedTuple):
    endpoint: str
    pid: int
    variables: dict[str, str]
    """For its clients."""

    def section(self, prefix: str, capacity: str) -> dict[str, str]:
        """`pool.shared`."""
        return {"url": f"s3://{BUCKET}/{prefix}", "capacity": capacity, "endpoint": self.endpoint, "region": REGION}


@contextmanager
def s3_server(folder: Path, host: str = "127.0.0.1") -> Iterator[S3Server]:
    """Only its S3 gateway listens on `host`. Meanwhile this process's environment has the credentials."""
    folder.mkdir(parents=True, exist_ok=True)
    ports = _free_ports()
    variables = {
        "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3", f"-s3.ip.bind={host}", "-s3.port.iceberg=0", "-s3.localSocket=s3", "-filer.localSocket=filer"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=64", "-master.electionTimeout=1s"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with ExitStack() as stack:
        stack.callback(_restore, {name: os.environ.get(name) for name in variables})
        os.environ.update(variables)
        log = stack.enter_context((folder / "log.txt").open("w"))
        for part in _PARTS:  # It makes these whatever it is told, and leaves them.
            stack.callback(Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink, True)
        process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
        stack.callback(process.kill)
        server = S3Server(f"http://{host}:{ports['s3.port']}", process.pid, variables)
        _make_bucket(server, process, folder)
        yield server


def _free_ports() -> dict[str, int]:
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS}


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value


def _make_bucket(server: S3Server, process: subprocess.Popen[bytes], folder: Path) -> None:
    """And wait until it takes two objects: after the first, a new server takes none for 15 s."""
    retries = fs.AwsStandardS3RetryStrategy(max_attempts=1)
    files = fs.S3FileSystem(
        region=REGION, endpoint_override=server.endpoint, allow_bucket_creation=True, retry_strategy=retries
    )
    deadline_s = time.monotonic() + START_DEADLINE_S
    while process.poll() is None and time.monotonic() < deadline_s:
        try:
            files.create_dir(BUCKET)
            for _ in range(2):
                with files.open_output_stream(f"{BUCKET}/ready") as file:
                    file.write(bytes(1 << 16))
        except OSError:
            time.sleep(0.1)
        else:
            return
    raise BenchmarkError(f"SeaweedFS did not start. It said: {(folder / 'log.txt').read_text()[-500:]}")
