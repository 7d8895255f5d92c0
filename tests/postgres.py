"""A throwaway PostgreSQL on loopback, from the machine's binaries, for tests and benchmarks."""

import asyncio
import glob
import os
import shutil
import socket
import subprocess
import tempfile
import textwrap
import uuid
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from .support import until

PASSWORD = "s3cr3t-pw"


class Unavailable(Exception):
    pass


@contextmanager
def or_skip(service):
    """Start a service, or skip the test if its program is not installed."""
    import pytest

    with ExitStack() as stack:
        try:
            started = stack.enter_context(service)
        except Unavailable as reason:
            (pytest.fail if os.environ.get("PRIOSCHED_TEST_NO_SKIP") else pytest.skip)(str(reason))
        yield started


def query(url, sql, script=False):
    import asyncpg

    async def ask():
        connection = await asyncpg.connect(url.partition("?takeover")[0], statement_cache_size=0)
        try:
            return await connection.execute(sql) if script else list(map(tuple, await connection.fetch(sql)))
        finally:
            await connection.close()

    return asyncio.run(ask())


def until_disconnected(url):
    """Wait until the server has closed the named connections, which outlive their processes a little."""
    named = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name != ''"
    until(lambda: not query(url, named))


@contextmanager
def new_database(url):
    name = f"priosched_{uuid.uuid4().hex}"
    query(url, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(url)._replace(path=f"/{name}").geturl()
    finally:
        query(url, f"DROP DATABASE {name} WITH (FORCE)")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def pgbouncer(url, pool_size):
    """A PgBouncer in transaction mode in front of a server. This gives the URL that leads through it."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        raise Unavailable("no PgBouncer: install it")
    parts, port = urlsplit(url), free_port()
    settings = f"""
        [databases]
        * = host={parts.hostname} port={parts.port or 5432} user={parts.username} password={parts.password}
        [pgbouncer]
        listen_addr = 127.0.0.1
        listen_port = {port}
        unix_socket_dir =
        auth_type = any
        pool_mode = transaction
        default_pool_size = {pool_size}
    """
    with tempfile.NamedTemporaryFile("w") as file:
        print(textwrap.dedent(settings), file=file, flush=True)
        os.chmod(file.name, 0o644)
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        with subprocess.Popen([program, "-q", file.name], user=user) as process:
            try:
                until(lambda: accepts(port))
                yield parts._replace(netloc=f"{parts.username}@127.0.0.1:{port}").geturl()
            finally:
                process.kill()


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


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
        self.run("initdb", "--no-sync", "--locale=C", "-EUTF8", "-Utester", "-Apassword", "--pwfile=password")
        self.port = free_port()  # as late as possible, since another process may take it meanwhile
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"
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
