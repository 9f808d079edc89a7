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
class _Request:
    texts: list[Text]
    asked: contract.Asked
    outputs: list[str]  # if it names none, Triton lists all that the configuration declares


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        values = {name: value["string_value"] for name, value in config["parameters"].items()}
        on_gpu = args["model_instance_kind"] == "GPU"
        if on_gpu:
            _use_only_gpu(int(args["model_instance_device_id"]))
        folder = Path(args["model_repository"], args["model_version"], CLASSIFIER)
        threads = int(values["threads"]) if values["threads"] else None
        self.predictor = load_classifier(folder, "cuda" if on_gpu else "cpu", threads)
        if contract.short(self.predictor.fingerprint) != values["fingerprint"]:
            raise MPDError(
                f"config.pbtxt describes another classifier than {folder}. Write both with mpd triton."
            )
        self.max_characters = int(values["max_characters"])
        for stage in self.predictor.stages:  # each by itself, as no text here need be handed on to it
            for texts in contract.warm_up_texts(stage.pairs):
                stage.score(texts, novelty=self.predictor.has_novelty)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Score all the requests in one batch. An invalid or cancelled one gets its own error."""
        responses, batch = {}, {}
        for index, request in enumerate(requests):
            if request.is_cancelled():
                responses[index] = _failure("The request was cancelled.", triton.TritonError.CANCELLED)
                continue
            try:
                batch[index] = self._read(request)
            except MPDError as error:
                responses[index] = _failure(str(error), triton.TritonError.INVALID_ARG)
        responses |= self._answer(batch) if batch else {}
        return [responses[index] for index in range(len(requests))]

    def _read(self, request: Any) -> _Request:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        pairs, outputs = self.predictor.pairs, request.requested_output_names()
        texts = contract.check_texts(contract.read_texts(tensors, pairs), pairs, self.max_characters)
        parameters = json.loads(request.parameters() or "{}")
        return _Request(texts, contract.read_parameters(self.predictor, parameters, outputs), outputs)

    def _answer(self, batch: dict[int, _Request]) -> dict[int, Any]:
        texts = [text for request in batch.values() for text in request.texts]
        limits = {request.asked for request in batch.values()}
        try:
            scores = self.predictor.score(texts, novelty=any(asked.novelty for asked in limits))
        except MPDError as error:
            if len(batch) == 1:
                return {index: _failure(str(error), triton.TritonError.INTERNAL) for index in batch}
            return {index: self._answer({index: request})[index] for index, request in batch.items()}
        written = {asked: contract.write_scores(scores, self.predictor, asked) for asked in limits}
        responses, start = {}, 0
        for index, request in batch.items():
            rows, tensors = slice(start, start + len(request.texts)), written[request.asked]
            outputs = [triton.Tensor(name, tensors[name][rows].copy()) for name in request.outputs]
            responses[index], start = triton.InferenceResponse(outputs), rows.stop
        return responses


def _failure(message: str, code: Any) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(message, code))


def _use_only_gpu(index: int) -> None:
    """Each instance is a process of its own, and mpd runs on the first GPU that a process sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
