"""Writes a chat model of random weights for llama.cpp. It reads bytes, and answers in milliseconds."""

import sys

import gguf
import numpy as np

WIDTH = 32
SPECIAL = ["<unk>", "<|im_start|>", "<|im_end|>"]
SHORT_CUTS = ['{"label":"', '"}']
TOKENS = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *SHORT_CUTS, "▁"]

writer, rng = gguf.GGUFWriter(sys.argv[1], "llama"), np.random.default_rng(0)
writer.add_context_length(4096)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(WIDTH)
writer.add_block_count(1)
writer.add_head_count(1)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(TOKENS)
writer.add_token_scores([0.0] * len(TOKENS))
kinds = gguf.TokenType
writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 3])
writer.add_bos_token_id(1)
writer.add_eos_token_id(2)
writer.add_chat_template(
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)

words, output = rng.normal(0, 0.3, (2, len(TOKENS), WIDTH)).astype(np.float32)
# The first channel is constant, and so acts as a bias. It keeps the answers short.
words[:, 0], output[:, 0] = 1, 0
output[[TOKENS.index(token) for token in ("<0x09>", "<0x0A>", "<0x20>", "▁")], 0] = -20
output[[TOKENS.index(token) for token in SHORT_CUTS], 0] = 20
writer.add_tensor("token_embd.weight", words)
writer.add_tensor("output.weight", output)
for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
    writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
    weights = rng.normal(0, 0.6, (WIDTH, WIDTH)).astype(np.float32)
    weights[0] = 0
    writer.add_tensor(f"blk.0.{name}.weight", weights)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
