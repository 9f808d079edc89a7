"""The names of the files in a classifier folder. docs/folder.md describes the format."""

from mpd.inference.trained import MAX_STAGES
from mpd.tasks.task import MAX_TEMPLATES

FORMAT = 3
MANIFEST, CARD = "classifier.json", "README.md"
HEAD, HEAD_GRAPH, NOVELTY = "head.safetensors", "head.onnx", "novelty.safetensors"
SEEN = "seen.safetensors"
# Each is a .json file of texts and a .safetensors file of arrays. Only formats 1 and 2 have the first two.
EXAMPLES, POOL, DEMONSTRATIONS = "examples", "unlabelled_examples", "demonstrations"


def _numbered(name: str, count: int) -> list[str]:
    return [name, *(f"{name}-{number}" for number in range(2, count + 1))]


ENCODERS = _numbered("encoder", MAX_STAGES * MAX_TEMPLATES)
DEMONSTRATION_ENCODERS = _numbered("demonstration_encoder", MAX_STAGES)
CHECKPOINTS = _numbered("checkpoint", MAX_TEMPLATES)
STAGES = ["", *(f"stage-{number}/" for number in range(2, MAX_STAGES + 1))]  # what a stage's paths start with

OURS = {
    *(MANIFEST, HEAD, HEAD_GRAPH, NOVELTY, SEEN),
    *(f"{rows}.{kind}" for rows in (EXAMPLES, POOL, DEMONSTRATIONS) for kind in ("json", "safetensors")),
    *ENCODERS,
    *DEMONSTRATION_ENCODERS,
    *CHECKPOINTS,
    *(stage.rstrip("/") for stage in STAGES[1:]),
}
