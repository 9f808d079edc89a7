"""The baseline: FastAPI around transformers, as one would write it in an afternoon.

It runs the classifier's model in fp32 on its templates, which share a batch, and reads the label words'
logits. It has no head, which would only add to its time.
"""

import json
import sys
import threading
from pathlib import Path

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from transformers import AutoModelForMaskedLM, AutoTokenizer


class WrapperRequest(BaseModel):
    texts: list[str]


def build_app(classifier: Path) -> FastAPI:
    values = json.loads((classifier / "classifier.json").read_bytes())
    name, templates = values["readers"][0]["model"], values["task"]["templates"]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForMaskedLM.from_pretrained(name).eval()
    words = [
        tokenizer.encode(f" {word}", add_special_tokens=False)[0]
        for word in values["head"]["words.spellings"]
    ]
    app, one_at_a_time = FastAPI(), threading.Lock()  # or FastAPI's 40 threads would fight over the cores

    @app.post("/v1/classify")
    def classify(request: WrapperRequest) -> dict[str, list[list[float]]]:
        prompts = [
            t.format(text=text, mask=tokenizer.mask_token) for text in request.texts for t in templates
        ]
        with one_at_a_time, torch.inference_mode():
            batch = tokenizer(prompts, padding=True, return_tensors="pt")
            logits = model(**batch).logits[batch["input_ids"] == tokenizer.mask_token_id][:, words]
        return {"results": logits.reshape(len(request.texts), len(templates), -1).mean(1).softmax(1).tolist()}

    @app.get("/v2/health/ready")
    async def ready() -> bool:
        return True

    return app


if __name__ == "__main__":
    uvicorn.run(
        build_app(Path(sys.argv[1])), port=int(sys.argv[2]), log_level="warning", timeout_keep_alive=75
    )
