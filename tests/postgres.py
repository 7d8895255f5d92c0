"""A throwaway PostgreSQL on loopback, from the machine's binaries, for tests and benchmarks."""

import asyncio
import glob
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from urllib.parse import urlsplit

PASSWORD = "s3cr3t-pw"


class Unavailable(Exception):
    pass


def query(url, sql, script=False):
    import asyncpg

    async def ask():
        connection = await asyncpg.connect(url.partition("?takeover")[0])
        try:
            return await connection.execute(sql) if script else list(map(tuple, await connection.fetch(sql)))
        finally:
            await connection.close()

    return asyncio.run(ask())


@contextmanager
def new_database(url):
    name = f"priosched_{uuid.uuid4().hex}"
    query(url, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(url)._replace(path=f"/{name}").geturl()
    finally:
        query(url, f"DROP DATABASE {name} WITH (FORCE)")


class Postgres:
    def __enter__(self):
        found = [*glob.glob("/usr/lib/postgresql/*/bin/initdb"), shutil.which("initdb")]
        if not found[0]:
            raise Unavailable("no PostgreSQL: install it, or set PRIOSCHED_TEST_POSTGRES to a server's URL")
        self.bin, self.folder = os.path.dirname(os.path.realpath(found[0])), tempfile.mkdtemp()
        self.user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        with open(f"{self.folder}/password", "w") as file:
            file.write(PASSWORD)
        if self.user:
            for path in (self.folder, file.name):
                shutil.chown(path, self.user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.run("initdb", "--no-sync", "--locale=C", "-EUTF8", "-Utester", "-Apassword", "--pwfile=password")
        self.start()
        return self

    def run(self, program, *args):
        command = [f"{self.bin}/{program}", "-D", "data", *args]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k ''")

    def stop(self, mode):
        self.run("pg_ctl", "stop", "-m", mode)

    def __exit__(self, *exc_info):
        self.stop("immediate")
        shutil.rmtree(self.folder)
