"""The JSON that the server reads and writes, as its OpenAPI document shows it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from mpd.tasks.labels import MAX_CLASSES

Label = str | bool | int | float
Pair = Annotated[list[str], Field(min_length=2, max_length=2)]
TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2)]


class ClassifyRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"examples": [{"texts": ["A joy to watch."]}]}
    )

    texts: list[str | Pair | dict[str, Any]] = Field(
        min_length=1, fail_fast=True, description="Texts, pairs of texts, or records of a text's fields."
    )
    model: str | None = Field(None, description="A folder's name. Optional if the server has one model.")
    top_k: int | None = Field(None, ge=1, le=MAX_CLASSES, description="Give only the likeliest classes.")
    threshold: float | None = Field(
        None, ge=0, le=1, description="Below this confidence, the label is null. Default: the stored one."
    )
    max_novelty: float | None = Field(
        None, ge=0, le=1, description="Above this novelty, the label is null. Default: the stored one."
    )
    novelty: bool = Field(False, description="Add each text's novelty.")
    explain: bool = Field(False, description="Add warnings, the words that decided, and each score's parts.")


class PredictParameters(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    top_k: int | None = Field(default=None, ge=1, le=MAX_CLASSES, description="Give only the first classes.")
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class PredictRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"examples": [{"inputs": "A joy to watch."}]}
    )

    inputs: str | TextOrPair | Annotated[list[TextOrPair], Field(min_length=1, fail_fast=True)] = Field(
        description="A text, a pair, or a batch in which each text or pair is a list."
    )
    raw_scores: bool = Field(False, description="Give logits in place of probabilities.")
    truncate: bool | None = Field(None, description="If false, a text that would be cut is an error.")
    truncation_direction: Literal["Right", "right", "Left", "left"] = "Right"
    parameters: PredictParameters | None = Field(None, description="With it, the answer is always a batch.")


class Prediction(BaseModel):
    label: str
    score: float
    cut: bool = Field(False, description="Only if true: the end of the text went unread.")
    fallback: bool = Field(False, description="Only if true: a local stage answered in place of the LLM.")


def json_body(*names: str) -> dict[str, Any]:
    """A route that reads its own body has to tell FastAPI which schemas it takes."""
    schemas = [{"$ref": f"#/components/schemas/{name}"} for name in names]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class ViewScore(BaseModel):
    view: str = Field(description="A template, or the sentence vector.")
    transport: float = Field(description="What its match with the class's prototypes added to the score.")
    plan: list[float] = Field(description="The mass that it sent to each prototype.")
    words: dict[str, float] = Field(description="What each calibrated label word added to the score.")


class ClassScore(BaseModel):
    label: Label
    probability: float
    score: float = Field(description="The bias, plus all that the views added.")
    bias: float
    views: list[ViewScore]
    lexical: float = Field(0, description="If it has a lexical view: what that added to the score.")


class NearestExample(BaseModel):
    text: str | Pair
    label: Label | list[Label]
    similarity: float


class AnswerWarning(BaseModel):
    kind: Literal["unreadable", "off_topic", "weak", "cut"]
    message: str = Field(description="A sentence to show to a person.")
    read: float | None = Field(None, description="For a cut text: the share of it that was read.")


class Span(BaseModel):
    text: str = Field(description="A word or a run of words. Joined, the spans are the text that was read.")
    part: int = Field(description="0, or 1 for the second text of a pair.")
    label: Label | None = Field(description="The class that the weight is for; null in a regression.")
    weight: float = Field(description="How far the log-odds, or the number, fall when it is left out.")


class RunnerUp(BaseModel):
    label: Label
    probability: float
    behind: float = Field(description="How far its probability is from one that would have been chosen.")


class Result(BaseModel):
    label: Label | list[Label] | None = Field(
        description="A list if multi-label; a number if a regression; null if the text is refused."
    )
    confidence: float
    probabilities: dict[str, float]
    cut: bool = Field(description="Whether the end of the text went unread.")
    reason: str | None = Field(None, description="Only for a text that the model can't read: why not.")
    novelty: float | None = Field(
        None, description="If asked for or limited: how unlike the training texts it is, from 0 to 1."
    )
    stage: int | None = Field(None, description="In a cascade: the stage that answered, counted from 1.")
    fallback: bool = Field(False, description="If a later stage is hosted: whether it failed to answer.")
    warnings: list[AnswerWarning] = Field([], description="With `explain`: reasons not to trust the answer.")
    why: list[str] = Field([], description="With `explain`: sentences that name the words that decided.")
    spans: list[Span] = Field([], description="With `explain`: the weight of each word or run of words.")
    runner_up: RunnerUp | None = Field(None, description="With `explain`: the likeliest class not given.")
    classes: list[ClassScore] = Field([], description="With `explain`: the parts of the top classes' scores.")
    nearest: list[NearestExample] = Field(
        [], description="With `explain` and --show-examples: the winning class's nearest training rows."
    )


class ClassifyResponse(BaseModel):
    model: str
    fingerprint: str = Field(description="A hash of the folder that answered. A reload changes it.")
    results: list[Result]


class EncoderInfo(BaseModel):
    format: int
    spec: dict[str, Any]
    max_rows: int
    max_words: int


class ClassThreshold(BaseModel):
    label: Label
    threshold: float


class AuditInfo(BaseModel):
    promise: float | None = Field(description="The agreement with the teacher that was promised.")
    texts: int = Field(description="In the audit's sample.")
    agreed: int
    bound: float = Field(description="The agreement is at least this, with 95% confidence at all times.")
    broken: bool = Field(description="Whether the promise is shown broken, so that the teacher answers all.")


class ModelInfo(BaseModel):
    name: str
    fingerprint: str
    kind: Literal["single", "multi", "regression", "encoder"]
    classes: list[Label] = []
    pairs: bool = False
    text_columns: list[str] = Field([], description="The fields of the records that it takes, if any.")
    stages: int = Field(1, description="More than one in a cascade.")
    novelty: bool = Field(False, description="Whether it can measure novelty.")
    threshold: float | None = Field(None, description="Stored in its folder.")
    max_novelty: float | None = Field(None, description="Stored in its folder.")
    class_thresholds: list[ClassThreshold] = Field([], description="From which a class is given.")
    grades: list[Label] = Field([], description="The classes from low to high, if they are ordered.")
    hierarchy: bool = Field(
        False, description="Whether the classes are paths, so that a label may be a parent."
    )
    none_label: Label | None = Field(None, description="The label of texts that fit no class.")
    audit: AuditInfo | None = Field(None, description="If it is audited.")
    encoder: EncoderInfo | None = Field(None, description="If the model is an encoder alone.")


class ModelList(BaseModel):
    models: list[ModelInfo]
    limits: dict[str, int | float]


class ErrorResponse(BaseModel):
    error: str


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """OpenAPI descriptions of these error statuses, for a route's `responses`."""
    meanings = {
        400: "The body can't be decoded. Invalid JSON is a 422.",
        401: "The API key is missing or wrong.",
        404: "There is no such model.",
        408: "The body came too slowly.",
        412: "The encoder is not the one named in If-Match.",
        413: "The body is too large.",
        422: "The request is invalid, or has too many texts or characters.",
        429: "The server is busy: too many requests or bytes, or too long a wait.",
        502: "The classifier's remote encoder or LLM failed.",
        503: "The models are still loading, or a hosted model is down and nothing may stand in.",
    }
    return {status: {"model": ErrorResponse, "description": meanings[status]} for status in statuses}


GET_ERRORS = errors(401, 404, 412, 422, 503)
POST_ERRORS = GET_ERRORS | errors(400, 408, 413, 429, 502)


def tensor_message(key: str, example: list[dict[str, Any]]) -> dict[str, Any]:
    """The OpenAPI content of a KServe message. It has no pydantic class, as mpd.network.tensors parses it."""
    tensor = {
        "type": "object",
        "required": ["name", "datatype", "shape"],
        "properties": {
            "name": {"type": "string"},
            "datatype": {"enum": ["BYTES", "BOOL", "INT64", "FP32"]},
            "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
            "data": {"type": "array"},
        },
    }
    schema = {"type": "object", "required": [key], "properties": {key: {"type": "array", "items": tensor}}}
    return {
        "application/json": {"schema": schema, **({"example": {key: example}} if example else {})},
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
    }


def tensor_route(example: dict[str, Any]) -> dict[str, Any]:
    """Arguments for a POST route that takes and gives tensors."""
    return {
        "responses": POST_ERRORS | {200: {"content": tensor_message("outputs", [])}},
        "openapi_extra": {"requestBody": {"required": True, "content": tensor_message("inputs", [example])}},
    }
