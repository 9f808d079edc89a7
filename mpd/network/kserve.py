"""Clients for one model on a KServe v2 server, over HTTP or over NVIDIA Triton's gRPC."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any
from urllib.parse import quote

from mpd.errors import MPDError
from mpd.network.calls import Address, ServerError, with_retries
from mpd.network.connection import Connection
from mpd.network.tensors import Tensors

_GRPC_STATUSES = {"UNAVAILABLE": 503, "RESOURCE_EXHAUSTED": 429}


class HttpModel:
    def __init__(self, address: Address, name: str, headers: dict[str, str], timeout: float) -> None:
        self._connection = Connection(address, headers, timeout)
        self._route = f"/v2/models/{quote(name, safe='')}"

    def config(self) -> Any:
        return self._connection.get_json(f"{self._route}/config")

    def infer(self, texts: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        return self._connection.exchange(f"{self._route}/infer", texts, parameters)


class GrpcModel:
    """The same interface as `HttpModel`. gRPC's errors are mapped to HTTP statuses."""

    def __init__(self, address: Address, name: str, headers: dict[str, str], timeout: float) -> None:
        try:
            self._triton = import_module("tritonclient.grpc")
        except (ImportError, RuntimeError):  # tritonclient raises the second if grpcio is missing
            raise MPDError("gRPC needs tritonclient. Run: pip install 'tritonclient[grpc]'") from None
        self._client = self._triton.InferenceServerClient(address.netloc, ssl=address.scheme == "grpcs")
        self._origin, self._name, self._headers, self._timeout = address.origin, name, headers, timeout

    def config(self) -> Any:
        return self._call(self._client.get_model_config, as_json=True)["config"]

    def infer(self, texts: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        inputs = [
            self._triton.InferInput(name, values.shape, "BYTES").set_data_from_numpy(values)
            for name, values in texts.items()
        ]
        result = self._call(self._client.infer, inputs=inputs, parameters=dict(parameters))
        return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}

    def _call(self, method: Callable[..., Any], **options: Any) -> Any:
        def once(seconds: float) -> Any:
            try:
                return method(self._name, headers=dict(self._headers), client_timeout=seconds, **options)
            except self._triton.InferenceServerException as error:
                if error.status() == "StatusCode.DEADLINE_EXCEEDED":
                    raise TimeoutError(f"No answer from {self._origin}.") from None
                raise ServerError(f"{self._origin}: {error.message()}", _status(error)) from None

        return with_retries(once, self._timeout)


def _status(error: Any) -> int | None:
    if "failed to connect" in error.message():  # gRPC has one status for this and for a full queue
        return None
    return _GRPC_STATUSES.get((error.status() or "").removeprefix("StatusCode."), 400)
