"""`type: umbridge`: a client of the UM-Bridge protocol, version 1.0."""

import base64
import http.client
import json
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any, ClassVar
from urllib.parse import unquote_to_bytes

import numpy as np
from pydantic import Field, HttpUrl, JsonValue, ValidationError, field_serializer, field_validator

from zoapmc.blackbox.external import ExternalSpec
from zoapmc.blackbox.runner import Failure, InputRows, Outcome, OutputRequirements, Runner, flatten_rows
from zoapmc.blackbox.seeds import compute_query_seed
from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc.errors import JobError, RunError
from zoapmc.spec import format_suggestion

MIN_HANDSHAKE_TIMEOUT_SECONDS = 60.0
_NOT_FINITE = re.compile(rb"-?\b(?:nan|inf)\b")
"""The Python server prints its lists with `repr`, which is not JSON for these values."""


def strip_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/?#\s]*@", "", text)


def _make_authorization_header(url: HttpUrl) -> dict[str, str]:
    if not (url.username or url.password):
        return {}
    credentials = unquote_to_bytes(f"{url.username or ''}:{url.password or ''}")
    return {"Authorization": f"Basic {base64.b64encode(credentials).decode()}"}


class UMBridgeSpec(ExternalSpec):
    resumable_keys: ClassVar[frozenset[str]] = ExternalSpec.resumable_keys | {"url"}

    url: HttpUrl = Field(repr=False)
    model: str = "forward"
    config: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("url", mode="wrap")
    @classmethod
    def _validate_url(cls, url: Any, handler: Any) -> Any:
        """Validate `url` with an error message that omits it, since it may contain a password."""
        try:
            return handler(url)
        except ValidationError:
            raise ValueError(
                "should be like http://host:4242. In a password, write / ? # as %2F %3F %23"
            ) from None

    @field_serializer("url")
    def _serialize_url(self, url: HttpUrl) -> str:
        return self.address

    @property
    def address(self) -> str:
        """The URL without credentials, for display and storage."""
        return strip_credentials(str(self.url))

    def create_runner(self, context: SimulatorContext) -> Runner:
        return UMBridgeRunner(self, context)

    def describe_execution(self) -> list[str]:
        return [f"the UM-Bridge model '{self.model}' at {self.address}", *super().describe_execution()]


class UMBridgeRunner(Runner):
    """Sends one request per query, each on a separate connection that `close` can shut down."""

    def __init__(self, spec: UMBridgeSpec, context: SimulatorContext) -> None:
        self._spec, self._seed = spec, context.seed
        self._open_sockets: set[socket.socket] = set()
        handshake_timeout = max(MIN_HANDSHAKE_TIMEOUT_SECONDS, spec.timeout or 0)
        models = self._request("Info", None, "models", handshake_timeout)
        if spec.model not in models:
            hint = format_suggestion(spec.model, list(map(str, models)))
            raise JobError(f"simulator.model: {spec.address} has no model '{spec.model}'; {hint}")
        input_sizes = self._request("InputSizes", self._make_request_body(0), "inputSizes", handshake_timeout)
        part_sizes = [
            prod(shape) * (1 + (name in context.complex_parts)) for name, shape in context.shapes.items()
        ]
        # One part may fill several inputs, and several parts one input. Anything else is a mismatch.
        if input_sizes != part_sizes and not (
            1 in (len(input_sizes), len(part_sizes)) and sum(input_sizes) == sum(part_sizes)
        ):
            raise JobError(
                f"The model '{spec.model}' takes inputs of sizes {input_sizes}, "
                f"but the unknown has {part_sizes}."
            )
        self._split_indices = np.cumsum(input_sizes)[:-1]

    def run(
        self, rows: InputRows, query_indices: list[int], expected: OutputRequirements
    ) -> Iterator[list[Outcome]]:
        inputs = [piece.tolist() for piece in np.split(flatten_rows(rows)[0], self._split_indices)]
        body = self._make_request_body(query_indices[0]) | {"input": inputs}
        try:
            vectors = self._request("Evaluate", body, "output", self._spec.timeout)
            outcome = expected.validate_output(
                np.array([value for vector in vectors for value in vector], dtype=float)
            )
        except RunError as error:
            outcome = Failure(str(error))
        except (TypeError, ValueError, OverflowError):
            outcome = Failure(f"The output from {self._spec.address} is not a list of lists of numbers.")
        yield [outcome]

    def close(self) -> None:
        for open_socket in list(self._open_sockets):
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

    def _make_request_body(self, query_index: int) -> dict[str, Any]:
        seed = compute_query_seed(self._seed, query_index)
        config = {key: seed if value == "{seed}" else value for key, value in self._spec.config.items()}
        return {"name": self._spec.model, "config": config}

    def _request(
        self, endpoint: str, body: dict[str, Any] | None, key: str, timeout: float | None
    ) -> list[Any]:
        """Send `body` to `endpoint`, and return the list under `key` in the server's response."""
        address = f"{self._spec.address.rstrip('/')}/{endpoint}"
        try:
            status, text = self._send(endpoint, body, timeout)
        except TimeoutError:
            limit = (
                f"its time limit of {timeout:g} s (simulator.timeout)" if timeout else "the system's limit"
            )
            raise RunError(f"The UM-Bridge server did not respond to {address} within {limit}.") from None
        except (OSError, http.client.HTTPException) as error:
            raise RunError(f"No response from the UM-Bridge server at {address}: {error}") from None
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            reply = json.loads(_NOT_FINITE.sub(b"NaN", text) if key == "output" else text)
            if status == http.HTTPStatus.OK and isinstance(reply[key], list):
                return list(reply[key])
        excerpt = text[:500].decode(errors="replace")
        raise RunError(f"The UM-Bridge server responded to {address} with status {status} and {excerpt!r}")

    def _send(self, endpoint: str, body: dict[str, Any] | None, timeout: float | None) -> tuple[int, bytes]:
        url = self._spec.url
        connection_type = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = connection_type(f"{url.host}:{url.port}", timeout=timeout)
        connection.connect()
        open_socket = connection.sock
        self._open_sockets.add(open_socket)
        try:
            open_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.request(
                "GET" if body is None else "POST",
                f"{(url.path or '').rstrip('/')}/{endpoint}",
                None if body is None else json.dumps(body).encode(),
                {
                    "Content-Type": "application/json",
                    "Connection": "close",
                    **_make_authorization_header(url),
                },
            )
            with connection.getresponse() as response:
                return response.status, response.read()
        finally:
            self._open_sockets.discard(open_socket)
            connection.close()
