"""Reading the tensors of a KServe v2 request, and writing those of its response."""

import zlib
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response

from mpd.errors import MPDError
from mpd.network.tensors import HEADER, MAX_TENSORS, Tensors, parameters, read_message, write_message
from mpd.serving.server.admission import HttpError, too_large
from mpd.serving.server.middleware import header
from mpd.serving.server.models import ServedModel
from mpd.serving.server.registry import registry_of
from mpd.serving.server.workers import run_step

VERSION = "1"  # KServe models have versions, and a folder is always version 1
INLINE_BYTES, INLINE_VALUES = 2**16, 2**11  # a larger request, or response, is handled on a thread


@dataclass(frozen=True)
class KServeRequest:
    """A parsed request. Its `message` is the JSON part, which also says how to write the response."""

    model: ServedModel
    message: dict[str, Any]
    inputs: Tensors

    @classmethod
    async def read(cls, request: Request, model: ServedModel) -> "KServeRequest":
        body, encoding = request.scope["body"], header(request.scope, b"content-encoding", "identity")
        limit, json_size = registry_of(request).limits.max_body, request.headers.get(HEADER)
        message, inputs = await run_step(
            lambda: read_message(_decompress(body, encoding, limit), json_size, "inputs"),
            len(body) <= INLINE_BYTES and encoding == "identity",
        )
        if not isinstance(message.get("id"), str | None):
            raise MPDError('"id" must be a string.')
        return cls(model, message, inputs)

    def requested_outputs(self, names: list[str]) -> dict[str, bool]:
        """The requested outputs, which must be among `names`, each with whether to send it in binary."""
        default, entries = self._in_binary(), self.message.get("outputs") or []
        if not (
            isinstance(entries, list)
            and len(entries) <= MAX_TENSORS
            and all(isinstance(entry, dict) and entry.get("name") in names for entry in entries)
        ):
            raise MPDError(f'"outputs" must be a list of objects, each with a name from {names}.')
        if any(parameters(entry).keys() & {"classification", "shared_memory_region"} for entry in entries):
            raise MPDError(
                "This server has no classification or shared memory extension. Ask for plain outputs."
            )
        return {entry["name"]: parameters(entry).get("binary_data", default) is True for entry in entries}

    def response(self, outputs: Tensors, requested: dict[str, bool]) -> Response:
        """The response with the `requested` outputs, or with all if none was requested."""
        requested = requested or dict.fromkeys(outputs, self._in_binary())
        message = {"model_name": self.model.name, "model_version": VERSION}
        message |= {} if self.message.get("id") is None else {"id": self.message["id"]}
        chosen, binary = (
            {name: outputs[name] for name in requested},
            [name for name in requested if requested[name]],
        )
        body, headers = write_message(message, "outputs", chosen, binary)
        return Response(body, headers=headers)

    async def respond(self, outputs: Tensors, requested: dict[str, bool]) -> Response:
        """Like `response`, but a large one is written on a thread."""
        inline = sum(values.size for values in outputs.values()) <= INLINE_VALUES
        return await run_step(lambda: self.response(outputs, requested), inline)

    def _in_binary(self) -> bool:
        return parameters(self.message).get("binary_data_output") is True


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding == "identity":
        return body
    try:
        body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)  # gzip or zlib
    except zlib.error:
        raise HttpError(400, "The body has a Content-Encoding, but is not valid gzip or deflate.") from None
    if len(body) > limit:
        raise too_large(limit)
    return body
