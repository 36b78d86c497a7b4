"""A real PostgreSQL server of the tests' own. It listens on a Unix socket only."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from programs import program
from waiting import until


class PostgresServer:
    def __enter__(self):
        found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        if found is None:
            (pytest.fail if os.environ.get("MEMPLANE_NEEDS_POSTGRES") else pytest.skip)("PostgreSQL is not installed")
        self._programs, self._folder = Path(found).resolve().parent, Path(tempfile.mkdtemp(prefix="memplane-pg-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--username=memplane", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._run("pg_ctl", "start", "--log=log", f"--options=-c listen_addresses= -k {self._folder}")

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def new_database(self, as_superuser=True):
        name = f"db_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            owner = "memplane" if as_superuser else name
            if not as_superuser:
                connection.execute(f"CREATE ROLE {owner} LOGIN")
            connection.execute(f"CREATE DATABASE {name} OWNER {owner}")
        return self._url(name, owner)

    @contextmanager
    def pgbouncer(self, mode):
        """Yields the URL of a new database, through a PgBouncer that is otherwise as it comes."""
        name = psycopg.conninfo.conninfo_to_dict(self.new_database())["dbname"]
        settings = f"""
            [databases]
            {name} = host={self._folder} user=memplane
            [pgbouncer]
            unix_socket_dir = {self._folder}
            auth_type = any
            pool_mode = {mode}
            server_round_robin = 1
        """  # The last makes a client change sessions as often as it can.
        (self._folder / "pgbouncer.ini").write_text("\n".join(map(str.strip, settings.splitlines())))
        command = [program("pgbouncer"), "--quiet", "pgbouncer.ini"]
        with subprocess.Popen(command, cwd=self._folder, user=self._user) as pooler:
            try:
                until((self._folder / ".s.PGSQL.6432").exists)
                yield f"{self._url(name)}&port=6432"
            finally:
                pooler.terminate()

    def _url(self, name, user="memplane"):
        return f"postgresql://{user}@/{name}?host={self._folder}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)
