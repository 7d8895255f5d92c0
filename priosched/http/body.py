"""A response's body: decompressing it, reading it into memory, and copying it for each caller.

urllib3 returns whatever it could decode, so a body that was cut short would pass for a whole one. This
file uses the private names of urllib3's decoders.
"""

import copy
import io
import zlib
from collections.abc import Generator, Iterator
from typing import Any

from requests import Response
from urllib3 import HTTPResponse
from urllib3.exceptions import ProtocolError
from urllib3.response import GzipDecoder

from .errors import ResponseTooLarge

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_LONGEST_GZIP_HEADER = 1 << 16
_CHUNK = 1 << 17


class _Gzip:
    """Decodes one or more gzip members, and ignores any other bytes after the last.

    urllib3's own decoder cannot say whether it stopped in such bytes or in a damaged member.
    """

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_FORMAT)
        self._input = b""
        self._after_last_member = False

    def decompress(self, data: bytes, max_length: int = -1) -> bytes:
        if not self._after_last_member:
            self._input += data
        output = bytearray()
        while self.has_unconsumed_tail and len(output) != max_length:
            if self._member.eof:
                if not self._input.startswith(_GZIP_MAGIC):
                    self._after_last_member, self._input = True, b""
                    break
                self._member = zlib.decompressobj(_GZIP_FORMAT)
            output += self._member.decompress(self._input, max(max_length - len(output), 0))
            self._input = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
        return bytes(output)

    @property
    def has_unconsumed_tail(self) -> bool:
        return len(self._input) >= (len(_GZIP_MAGIC) if self._member.eof else 1)

    @property
    def eof(self) -> bool:
        return self._member.eof and self._input != _GZIP_MAGIC[:1]

    def flush(self) -> bytes:
        return b""


class _GzipFile(_Gzip):
    """Checks a gzip file that the server has labelled as gzip-encoded, and passes it on still packed.

    Some servers really do compress such a file a second time. Then the outer layer is decoded.
    """

    def __init__(self) -> None:
        super().__init__()
        self._start = b""
        self._packed_twice: bool | None = None  # None until the first two bytes have been decoded

    def decompress(self, data: bytes, max_length: int = -1) -> bytes:
        if self._packed_twice is None:
            self._start += data
            trial = zlib.decompressobj(_GZIP_FORMAT)
            inside = trial.decompress(self._start, len(_GZIP_MAGIC))
            if len(inside) < len(_GZIP_MAGIC) and not trial.eof and len(self._start) < _LONGEST_GZIP_HEADER:
                return b""
            self._packed_twice, data = inside == _GZIP_MAGIC, self._start
        if self._packed_twice:
            return super().decompress(data, max_length)
        super().decompress(data, _CHUNK)
        while self.has_unconsumed_tail:
            super().decompress(b"", _CHUNK)
        return data


def _has_ended(decoder: Any) -> bool:
    stream = getattr(decoder, "_obj", decoder)
    return bool(stream.is_finished() if hasattr(stream, "is_finished") else stream.eof)  # brotli has no eof


class _CheckedDecoder:
    """Wraps urllib3's decoder for one response, and raises at the end if any encoding is unfinished."""

    def __init__(self, decoder: Any, keep_gzip: bool, may_be_empty: bool) -> None:
        # With several encodings, the first in the list is the innermost.
        self._layers = layers = getattr(decoder, "_decoders", [decoder])
        for position, layer in enumerate(layers):
            if isinstance(layer, GzipDecoder):
                layers[position] = _GzipFile() if keep_gzip and position == 0 else _Gzip()
        self._decoder = decoder if len(layers) > 1 else layers[0]
        self._may_be_empty = may_be_empty
        self._has_input = self._is_flushed = False

    def decompress(self, data: bytes, max_length: int = -1) -> Any:
        self._has_input |= bool(data)
        return self._decoder.decompress(data, max_length) if self._has_input and not self._is_flushed else b""

    @property
    def has_unconsumed_tail(self) -> bool:
        return self._has_input and not self._is_flushed and self._decoder.has_unconsumed_tail

    def flush(self) -> Any:
        if self._is_flushed or (self._may_be_empty and not self._has_input):
            return b""
        if not all(map(_has_ended, self._layers)):
            raise ProtocolError("the body ended in the middle of its compressed stream")
        self._is_flushed = True
        return self._decoder.flush()


class _CheckedResponse(HTTPResponse):
    """A response of urllib3's that uses a `_CheckedDecoder`."""

    keep_gzip = False
    _decoder: Any

    def _init_decoder(self) -> None:
        if self.keep_gzip and self.status == 206:
            return  # a part of a gzip file can be neither decoded nor checked
        super()._init_decoder()
        if self._decoder is not None and not isinstance(self._decoder, _CheckedDecoder):
            # If only the closing of the connection marks the body's end, an empty body may be a lost one.
            may_be_empty = self.length_remaining is not None or self.chunked or self.status != 200
            self._decoder = _CheckedDecoder(self._decoder, self.keep_gzip, may_be_empty)

    def stream(self, amt: int | None = 1 << 16, decode_content: bool | None = None) -> Generator[bytes]:
        self._init_decoder()
        yield from super().stream(amt, decode_content)
        # urllib3 does not always flush the decoder at the end of a stream.
        if decode_content and (rest := self._decode(b"", True, flush_decoder=True)):
            yield rest


def check_while_decoding(raw: Any, keep_gzip: bool) -> None:
    """Make an unread urllib3 response raise, whoever reads it, if its compressed body is incomplete.

    With `keep_gzip`, a body that is a gzip file is checked but not unpacked.
    """
    if type(raw) is HTTPResponse and raw._decoder is None and "content-encoding" in raw.headers:
        raw.__class__ = _CheckedResponse
        vars(raw)["keep_gzip"] = keep_gzip


def chunks(response: Response) -> Iterator[bytes]:
    if response._content is not False or response.raw is None:  # a hook or an adapter has supplied it
        yield response.content or b""
        return
    yield from response.iter_content(_CHUNK)


def read(response: Response, max_bytes: float, used: int) -> None:
    """Read the body into memory. `used` is the size of the redirects' bodies, which count too."""

    def check(size: int) -> None:
        if used + size > max_bytes:
            message = f"the body is larger than max_bytes, {max_bytes:,}: use to="
            raise ResponseTooLarge(message, response=response)

    if "content-encoding" not in response.headers:
        check(getattr(response.raw, "length_remaining", None) or 0)
    content = io.BytesIO()
    for chunk in chunks(response):
        check(content.tell() + len(chunk))
        content.write(chunk)
    response._content = content.getvalue()


def clone(response: Response) -> Response:
    """A copy that shares nothing that a caller could change."""
    copies: list[Response] = []
    for each in (*(earlier for earlier in response.history if earlier is not response), response):
        other = object.__new__(type(each))
        vars(other).update(vars(each))
        other.headers, other.cookies = copy.deepcopy(each.headers), each.cookies.copy()
        other.request, other._next = each.request and each.request.copy(), each._next and each._next.copy()
        other.history = list(copies)
        copies.append(other)
    return copies[-1]
