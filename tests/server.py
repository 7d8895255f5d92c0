"""The one fault-injecting HTTP server, for tests and benchmarks. It listens on loopback only.

The query steers each answer:

    wait=0.1        latency, in seconds          size=1000   a body of so many bytes, made from the path
    status=503      the status                   bps=5000    a bandwidth limit
    to=URL          a Location header            h=Name:val  any other header; may be repeated
    gzip=1, framing=chunked|close                digest=1    demand Digest auth
    fault=NAME      one of FAULTS                times=2     `status` and `fault` apply to so many arrivals

With no size, the body describes the request in JSON. The server is also a proxy, which leads every
CONNECT to `tunnel_to` and answers plain requests itself.
"""

import gzip
import hashlib
import json
import math
import select
import socket
import socketserver
import ssl
import struct
import sys
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate
from urllib.parse import parse_qsl, urlencode, urlsplit

FAULTS = ("reset", "hang", "drip", "drip-headers", "cut", "cut-headers", "unread")
LONGEST = 60  # seconds for which anything hangs
BLOCK = 1 << 16


def blocks(path, size):
    seed = hashlib.sha256(path.encode()).digest()
    block = seed * (min(size, BLOCK) // len(seed) + 1)
    return (block[: min(BLOCK, size - start)] for start in range(0, size, BLOCK))


def content(path, size):
    return b"".join(blocks(path, size))


@dataclass(slots=True)
class Arrival:
    time: float
    host: str
    method: str
    target: str
    path: str
    headers: dict
    client: str | None  # the name in its certificate
    body: bytes = b""
    status: int = 0
    whole: bool = False
    ended: float | None = None  # just before the last bytes were sent, or when the client was seen to go


class Quota:
    """Admits `rate` requests in any second, and answers 429 beyond that."""

    def __init__(self, rate):
        self.admitted = deque(maxlen=rate)

    def __call__(self, arrival):
        if len(self.admitted) == self.admitted.maxlen and arrival.time - self.admitted[0] < 1:
            return {"status": "429", "h": "Retry-After:1", "wait": "0"}
        self.admitted.append(arrival.time)
        return {}


class AnnouncedQuota:
    """Like GitHub: each account has `count` requests in a window, is told what remains, and gets 403 beyond
    it.
    """

    def __init__(self, count, seconds):
        self.count, self.seconds, self.windows = count, seconds, {}

    def __call__(self, arrival):
        now, account = time.time(), arrival.headers.get("authorization")
        reset, used = self.windows.get(account, (0, 0))
        if now >= reset:
            reset, used = math.ceil(now) + self.seconds - 1, 0
        self.windows[account] = reset, used + 1
        headers = f"X-RateLimit-Limit:{self.count}\nX-RateLimit-Remaining:{max(0, self.count - used - 1)}"
        plan = {"h": f"{headers}\nX-RateLimit-Reset:{reset}\nDate:{formatdate(now, usegmt=True)}"}
        return plan | (
            {"status": 403, "json": {"message": "API rate limit exceeded"}} if used >= self.count else {}
        )


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def setup(self):
        self.client = None
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
            self.client = (self.request.getpeercert() or {}).get("subjectAltName", [[None, None]])[0][1]
        super().setup()

    def finish(self):
        super().finish()
        self.request.close()

    def handle(self):
        while line := self.rfile.readline():
            method, target, _ = line.decode("latin-1").split()
            headers = {}
            while (line := self.rfile.readline().decode("latin-1")).strip():
                name, _, value = line.partition(":")
                headers[name.lower()] = value.strip()
            url = urlsplit(target)
            host = self.request.getsockname()[0]
            arrival = Arrival(time.monotonic(), host, method, target, url.path, headers, self.client)
            pairs = parse_qsl(url.query)
            plan = self.server.admit(arrival, dict(pairs))
            extra = [value for name, value in pairs if name == "h"] or plan.get("h", "").splitlines()
            try:
                if method == "CONNECT":
                    return self.tunnel()
                if not self.answer(arrival, plan, extra):
                    return
            finally:
                arrival.ended = arrival.ended or time.monotonic()

    def pause(self, seconds):
        """Sleep, unless the client goes."""
        poll = select.poll()
        poll.register(self.request, select.POLLIN)
        if poll.poll(seconds * 1000):
            raise ConnectionAbortedError

    def read_body(self, headers):
        if headers.get("transfer-encoding") != "chunked":
            size = int(headers.get("content-length", 0))
            if len(body := self.rfile.read(size)) < size:
                raise ConnectionAbortedError
            return body
        chunks = []
        while size := int(self.rfile.readline() or b"x", 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def answer(self, arrival, plan, extra):
        """False if the connection is to close."""
        fault, framing, send = plan.get("fault"), plan.get("framing"), self.request.sendall
        if fault == "unread":
            self.server.stopped.wait(LONGEST)
            return False
        arrival.body = self.read_body(arrival.headers)
        if wait := LONGEST if fault == "hang" else float(plan.get("wait", 0)):
            self.pause(wait)
        if fault == "reset":
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return False
        if "raw" in plan:
            return self.send_raw(plan["raw"])
        status = int(plan.get("status", 200))
        if "digest" in plan and not arrival.headers.get("authorization", "").startswith("Digest"):
            status, extra = 401, ['WWW-Authenticate:Digest realm="r", nonce="n", qop="auth"']
        if "json" in plan:
            parts, extra = [json.dumps(plan["json"]).encode()], [*extra, "Content-Type:application/json"]
        elif "text" in plan:
            parts = [plan["text"].encode()]
        elif "size" in plan:
            size = int(plan["size"])
            parts = blocks(arrival.path, size)
        else:
            echo = {name: getattr(arrival, name) for name in ("method", "target", "headers", "client")}
            parts = [json.dumps(echo | {"body": arrival.body.decode("latin-1")}, sort_keys=True).encode()]
        if "gzip" in plan:
            parts, extra = [gzip.compress(b"".join(parts))], [*extra, "Content-Encoding:gzip"]
        if closing := framing == "close" or arrival.headers.get("connection") == "close":
            extra = [*extra, "Connection:close"]
        if isinstance(parts, list):
            size = len(parts[0])
        if framing == "chunked":
            parts = [*(b"%x\r\n%b\r\n" % (len(part), part) for part in parts), b"0\r\n\r\n"]
        frame = {None: [f"Content-Length:{size}"], "chunked": ["Transfer-Encoding:chunked"], "close": []}
        location = [f"Location:{plan['to']}"] if "to" in plan else []
        lines = [f"HTTP/1.1 {status} Status", *extra, *location, *frame[framing]]
        data = "\r\n".join([*lines, "", ""]).encode()
        arrival.status = status
        if fault in ("cut-headers", "drip-headers"):
            send(b"HTTP/1.1 200 OK\r\nX-Partial: ")
            return fault == "drip-headers" and self.drip(b"x" * 1000)
        if fault in ("cut", "drip"):
            body = b"".join(parts)
            send(data + body[: len(body) // 2])
            return fault == "drip" and self.drip(body[len(body) // 2 : -1])
        for number, part in enumerate(() if arrival.method == "HEAD" else parts):
            if number or "bps" in plan:
                send(data)
                self.pause(len(part) / float(plan.get("bps", "inf")))
                data = b""
            data += part
        arrival.whole, arrival.ended = True, time.monotonic()
        send(data)
        return not closing

    def send_raw(self, steps):
        """Each step is bytes to send, a function to call, or None to close the connection."""
        for step in steps:
            if step is None:
                return False
            step() if callable(step) else self.request.sendall(step)
        return True

    def drip(self, data):
        for byte in data[: LONGEST * 20]:
            self.request.sendall(bytes([byte]))
            self.pause(0.05)
        return False

    def tunnel(self):
        with socket.create_connection(self.server.tunnel_to.server_address) as far:
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.request: far, far: self.request}
            while ready := select.select(list(other), [], [], LONGEST)[0]:
                if not (data := ready[0].recv(BLOCK)):
                    return
                other[ready[0]].sendall(data)


class Server(socketserver.ThreadingTCPServer):
    """`rule(arrival)` may return more of the plan, as if it had been in the query.

    Its `h` may have several lines, and its `json` or `text` is a body. It may also return `raw`, the steps of
    an answer that is written by hand: see `Handler.send_raw`.
    """

    daemon_threads = True
    block_on_close = False
    request_queue_size = 1024

    def __init__(self, host="127.0.0.1", *, tls=None, rule=None, tunnel_to=None, keep_log=True):
        assert host.startswith("127.")
        super().__init__((host, 0), Handler)
        self.host, self.port = self.server_address
        self.tls, self.rule, self.tunnel_to, self.keep_log = tls, rule, tunnel_to, keep_log
        self.base = f"{'https' if tls else 'http'}://{host}:{self.port}"
        self.log, self.counts, self.connections = [], Counter(), 0
        self.lock, self.stopped = threading.Lock(), threading.Event()
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                accepted = self.get_request()
                self.connections += 1
                self.process_request(*accepted)

    def admit(self, arrival, plan):
        with self.lock:
            if self.keep_log:
                self.log.append(arrival)
            if "times" in plan:
                self.counts[arrival.target] += 1
                if self.counts[arrival.target] > int(plan["times"]):
                    plan = {name: value for name, value in plan.items() if name not in ("status", "fault")}
            return plan | (self.rule(arrival) if self.rule else {})

    def url(self, path="/", **plan):
        return self.base + path + (f"?{urlencode(plan, doseq=True)}" if plan else "")

    def handle_error(self, request, client_address):
        """A client that goes away is no error."""
        if not isinstance(error := sys.exception(), (OSError, ValueError)):
            raise error

    def server_close(self):
        self.stopped.set()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        super().server_close()


class Authority:
    """A private CA, with its files in `folder`."""

    def __init__(self, folder):
        import trustme

        self.ca, self.folder = trustme.CA(), folder
        self.path = f"{folder}/ca.pem"
        self.ca.cert_pem.write_to_path(self.path)

    def server_context(self):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        names = [f"127.0.0.{n}" for n in range(1, 9)] + ["localhost", "example.com", "*.example.com"]
        self.ca.issue_cert(*names).configure_cert(context)
        self.ca.configure_trust(context)
        context.verify_mode = ssl.CERT_OPTIONAL
        return context

    def client_cert(self, name):
        path = f"{self.folder}/{name}.pem"
        self.ca.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(path)
        return path
