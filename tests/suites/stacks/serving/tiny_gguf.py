"""tiny_gguf.py FILE: a small Llama with random weights, which says words and never stops."""

import sys

import gguf
import numpy as np

WIDTH, HEADS = 64, 2
SPECIAL = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
WORDS = [f"\N{LOWER ONE EIGHTH BLOCK}w{number}" for number in range(61)]
TOKENS = SPECIAL + WORDS

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(32768)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(WIDTH)
writer.add_block_count(1)
writer.add_head_count(HEADS)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(TOKENS)
writer.add_token_scores([0.0] * len(TOKENS))
kind = gguf.TokenType
writer.add_token_types(
    [kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256 + [kind.NORMAL] * len(WORDS)
)

random = np.random.default_rng(0)


def weights(rows):
    return random.standard_normal((rows, WIDTH), dtype=np.float32)


output = weights(len(TOKENS))
output[: len(SPECIAL)] = 0  # Some word always scores higher.
writer.add_tensor("output.weight", output)
writer.add_tensor("token_embd.weight", weights(len(TOKENS)))
for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
    writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
    writer.add_tensor(f"blk.0.{name}.weight", weights(WIDTH) / 8)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
