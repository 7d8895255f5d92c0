"""A real nginx on loopback, which serves the files of a folder."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from .postgres import Unavailable, accepts
from .support import until


@contextmanager
def nginx(in_http="", in_location=""):
    """This gives an object with the `base` of its URLs, the `root` of its files, and a function that reads
    its `log`.
    """
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        raise Unavailable("no nginx: install it")
    with tempfile.TemporaryDirectory() as name, socket.socket() as holder:
        # Linux hands out no port that is bound like this, and still lets nginx listen on it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        folder, port = Path(name), holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        folder.chmod(0o755)
        (root := folder / "files").mkdir()
        temporary = "".join(
            f"{kind}_temp_path {folder}/temp;"
            for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid {folder}/pid; error_log {folder}/errors crit; events {{}}
            http {{
                log_format short '$status $body_bytes_sent'; access_log {folder}/log short;
                {temporary} {in_http}
                server {{ listen 127.0.0.1:{port}; location / {{ root {root}; {in_location} }} }}
            }}""")

        def log():
            """The status and the size of the body of each answer."""
            return [tuple(map(int, line.split())) for line in (folder / "log").read_text().splitlines()]

        with subprocess.Popen([program, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
            try:
                until(lambda: accepts(port))
                yield SimpleNamespace(base=f"http://127.0.0.1:{port}", port=port, root=root, log=log)
            finally:
                process.kill()
