"""Download a SmolLM2 model, and write it as an 8-bit or 4-bit GGUF file for llama.cpp."""

import json
import subprocess
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy the bfloat16 that the weights come in)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

Q8 = gguf.GGMLQuantizationType.Q8_0


def gguf_of(repository, folder):
    """The path of the model's file in `folder`, made on first use."""
    path = folder / f"{repository.rpartition('/')[2]}-q8_0.gguf"
    if path.exists():
        return path
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    source = Path(snapshot_download(repository, allow_patterns=files))
    config = json.loads((source / "config.json").read_bytes())
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    add_shape(writer, config)
    add_vocabulary(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
    add_tensors(writer, config, source / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(path)


def four_bit(source, server):
    """The path of a 4-bit copy, made on first use by the quantiser that comes with the server."""
    path = source.with_name(source.name.replace("q8_0", "q4_0"))
    if not path.exists():
        program, partial = Path(server).with_name("llama-quantize"), path.with_suffix(".partial")
        subprocess.run(
            [program, "--allow-requantize", "--pure", source, partial, "Q4_0"], check=True
        )
        partial.replace(path)
    return path


def add_shape(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_vocabulary(writer, config, tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def add_tensors(writer, config, path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with safe_open(path, "numpy") as tensors:
        for name in tensors.offset_keys():
            values = tensors.get_tensor(name).astype(np.float32)
            if count := heads.get(name.split(".")[-2]):
                # Transformers rotates a head's two halves; llama.cpp rotates neighbouring rows.
                halves = values.reshape(count, 2, -1, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            target = names.get_name(name, try_suffixes=[".weight"])
            if values.ndim == 1:
                writer.add_tensor(target, values)
            else:
                writer.add_tensor(target, gguf.quantize(values, Q8), raw_dtype=Q8)
