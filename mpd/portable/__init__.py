"""The portable export: a classifier as graphs of standard ONNX operators, which run without mpd.

`folder` writes and checks the files. `inputs` makes the tokenizers, and `stage` a stage's graph, whose parts
repeat the library's scoring step by step: `wiring` and `wordpiece` for the tokens, `prompts`, `operators` for
the encoders, `novelty` with `first_word`, `readability` and `decisions`. docs/portable.md has the result.
"""
