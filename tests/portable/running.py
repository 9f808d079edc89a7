"""A caller of a portable folder, with only ONNX Runtime and tokenizers, and a comparison with the library."""

import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from mpd.characters import mostly_capitals
from mpd.portable.folder import save_portable
from mpd.texts import tidied

TYPED = [
    "  Rain\u00a0and\u200b wind\r\n\r\n(storm) ",
    "SOUP AND BREAD",
    'goal, match!"',
    "cheese <mask> [SEP] cafe\u0301",
    "rice " * 700,
    "ฝนตกหนักมาก",
    "😀😀",
    "?!",
    "\u200b",
    "rain xq zv kj wq 12 qqq zzz xkcd",
]


def run_stage(folder, stage, texts, side="right"):
    feed = {}
    for entry in stage["inputs"]:
        rows = [[text] if isinstance(text, str) else text for text in texts]
        if entry["lowercase_capitals"]:
            rows = [[text.lower() if mostly_capitals(text) else text for text in row] for row in rows]
        if entry["lowercase_initial"]:
            rows = [tidied(tuple(row)) for row in rows]
        tokenizer = Tokenizer.from_file(str(folder / entry["tokenizer"]))
        if side == "left":
            tokenizer.enable_padding(direction="left", pad_id=7)
        encodings = tokenizer.encode_batch([row[entry["text"]] for row in rows])
        feed[entry["input_ids"]] = np.array([row.ids for row in encodings], np.int64)
        feed[entry["attention_mask"]] = np.array([row.attention_mask for row in encodings], np.int64)
    session = onnxruntime.InferenceSession(folder / stage["graph"], providers=["CPUExecutionProvider"])
    return dict(zip([one.name for one in session.get_outputs()], session.run(None, feed), strict=True))


def config_of(folder):
    return json.loads((folder / "config.json").read_text("utf-8"))


def run(folder, texts, side="right"):
    """Each output, from the stage that answers each text."""
    first, *later = config_of(folder)["stages"]
    outputs = run_stage(folder, first, texts, side)
    outputs["stage"], unsure = np.ones(len(texts), int), outputs.pop("unsure", [])
    rows = np.flatnonzero(unsure)
    for stage in later:
        if len(rows):
            found = run_stage(folder, stage, [texts[row] for row in rows], side)
            outputs["stage"][rows] += 1
            for name in found.keys() & outputs.keys():
                outputs[name][rows] = found[name]
            rows = rows[np.flatnonzero(found.get("unsure", []))]
    return outputs


def labels(folder, outputs):
    config = config_of(folder)
    label = {
        "single": lambda index: config["classes"][index],
        "multi": lambda given: [config["classes"][index] for index in np.flatnonzero(given)],
        "regression": float,
    }[config["kind"]]
    parents = [
        [*config["parents"], None][index] for index in outputs.get("parent", [-1] * len(outputs["cut"]))
    ]
    rows = zip(outputs["prediction"], outputs["refused"], parents, strict=True)
    return [parent if refused else label(prediction) for prediction, refused, parent in rows]


def assert_same_answers(model, folder, texts, atol=1e-4):
    """Export the model, and return its own scores once the portable files are seen to give them too."""
    save_portable(model, folder, overwrite=True)
    scores, found = model.score(texts, novelty=model.has_novelty), run(folder, texts)
    np.testing.assert_allclose(found["probabilities"], scores.probabilities, atol=atol)
    np.testing.assert_allclose(found["confidence"], scores.answer_confidence(), atol=atol)
    assert found["cut"].tolist() == scores.cut.tolist()
    if model.space.kind == "regression":
        np.testing.assert_allclose(found["prediction"], scores.predictions, atol=10 * atol)
    else:
        assert labels(folder, found) == scores.labels()
    if model.has_novelty:  # a percentile moves in steps, and rounding may take a text over one
        assert np.median(np.abs(found["novelty"] - scores.novelty)) < 1e-6
        np.testing.assert_allclose(found["novelty"], scores.novelty, atol=0.1)
    if model.is_cascade:
        assert found["stage"].tolist() == scores.stage.tolist()
    return scores
