"""The model that Triton's Python backend runs. Written repositories import it by this name."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton  # exists only inside Triton

from mpd.errors import MPDError
from mpd.serving import contract
from mpd.serving.nvidia.repository import CLASSIFIER
from mpd.storage.loading import load_classifier
from mpd.texts import Text


@dataclass(frozen=True)
class _TritonRequest:
    texts: list[Text]
    options: contract.RequestOptions
    outputs: list[str]  # if it names none, Triton lists all that the configuration declares


class TritonPythonModel:
    """Triton requires this class name, and calls `initialize` and `execute`."""

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        values = {name: value["string_value"] for name, value in config["parameters"].items()}
        on_gpu = args["model_instance_kind"] == "GPU"
        if on_gpu:
            _use_only_gpu(int(args["model_instance_device_id"]))
        folder = Path(args["model_repository"], args["model_version"], CLASSIFIER)
        threads = int(values["threads"]) if values["threads"] else None
        self.model = load_classifier(folder, "cuda" if on_gpu else "cpu", threads)
        if contract.short_fingerprint(self.model.fingerprint) != values["fingerprint"]:
            raise MPDError(
                f"config.pbtxt describes another classifier than {folder}. Write both with mpd triton."
            )
        self.max_characters = int(values["max_characters"])
        self.model.check_hosted()
        for stage in self.model.stages:  # one by one, as these texts may not reach a later stage
            for texts in [] if stage.hosted else contract.warm_up_texts(self.model.pairs):
                stage.score(texts, novelty=self.model.has_novelty)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Score all the requests in one batch. An invalid or cancelled one gets its own error."""
        responses, batch = {}, {}
        for index, request in enumerate(requests):
            if request.is_cancelled():
                responses[index] = _error_response("The request was cancelled.", triton.TritonError.CANCELLED)
                continue
            try:
                batch[index] = self._read(request)
            except MPDError as error:
                responses[index] = _error_response(str(error), triton.TritonError.INVALID_ARG)
        responses |= self._score_batch(batch) if batch else {}
        return [responses[index] for index in range(len(requests))]

    def _read(self, request: Any) -> _TritonRequest:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        pairs, outputs = self.model.pairs, request.requested_output_names()
        texts = contract.check_texts(contract.read_texts(tensors, pairs), pairs, self.max_characters)
        parameters = json.loads(request.parameters() or "{}")
        return _TritonRequest(texts, contract.read_parameters(self.model, parameters, outputs), outputs)

    def _score_batch(self, batch: dict[int, _TritonRequest]) -> dict[int, Any]:
        texts = [text for request in batch.values() for text in request.texts]
        distinct_options = {request.options for request in batch.values()}
        try:
            scores = self.model.score(texts, novelty=any(options.novelty for options in distinct_options))
        except MPDError as error:
            if len(batch) == 1:
                return {index: _error_response(str(error), triton.TritonError.INTERNAL) for index in batch}
            return {index: self._score_batch({index: request})[index] for index, request in batch.items()}
        written = {
            options: contract.write_scores(scores, self.model.fingerprint, options)
            for options in distinct_options
        }
        responses, start = {}, 0
        for index, request in batch.items():
            rows, tensors = slice(start, start + len(request.texts)), written[request.options]
            outputs = [triton.Tensor(name, tensors[name][rows].copy()) for name in request.outputs]
            responses[index], start = triton.InferenceResponse(outputs), rows.stop
        return responses


def _error_response(message: str, code: Any) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(message, code))


def _use_only_gpu(index: int) -> None:
    """Each instance is a process of its own, and mpd runs on the first GPU that a process sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
