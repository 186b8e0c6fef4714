"""Tiny GGUF models with random weights, and the same models in Transformers."""

import itertools
import re

import gguf
import numpy as np
import pytest

T = gguf.GGMLQuantizationType
WIDTH, FEED_FORWARD, HEADS, KV_HEADS, HEAD_DIM, CONTEXT, WINDOW = 64, 96, 4, 2, 32, 64, 5
CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
WORDS = ["he", "ll", "hell", "hello"]
VOCABULARY = len(CONTROL) + 256 + len(WORDS)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
LLAMA3_SCALING = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)


def tokenizer_or_skip():
    return pytest.importorskip("transformers", minversion="5.27")


def random_tensors(architecture="llama", layers=2, tied=False, seed=0):
    """float32 arrays by their names in a file."""
    random = np.random.default_rng(seed)
    q, kv = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {} if tied else {"output": (VOCABULARY, WIDTH)}
    layer = {"attn_norm": (WIDTH,), "attn_q": (q, WIDTH), "attn_k": (kv, WIDTH), "attn_v": (kv, WIDTH)}
    layer |= {"attn_output": (WIDTH, q), "ffn_norm": (WIDTH,), "ffn_down": (WIDTH, FEED_FORWARD)}
    layer |= {"ffn_gate": (FEED_FORWARD, WIDTH), "ffn_up": (FEED_FORWARD, WIDTH)}
    if architecture in ("qwen3", "gemma3"):
        layer |= {"attn_q_norm": (HEAD_DIM,), "attn_k_norm": (HEAD_DIM,)}
    if architecture == "gemma3":
        layer |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    tensors = {}
    for name, shape in shapes.items():
        is_matrix = len(shape) == 2
        tensors[f"{name}.weight"] = (
            random.normal(0, shape[1] ** -0.5, shape) if is_matrix else random.uniform(0.5, 1.5, shape)
        )
        if architecture == "qwen2" and re.search(r"attn_[qkv]$", name):
            tensors[f"{name}.bias"] = random.normal(0, 0.5, shape[0])
    return {name: array.astype(np.float32) for name, array in tensors.items()}


def llama3_factors(base=10000.0):
    """What each frequency is divided by: 1 for short waves, the factor for long ones, and a blend between."""
    scaling = LLAMA3_SCALING
    turns = scaling["original_max_position_embeddings"] * base ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False)
    kept = np.interp(turns / (2 * np.pi), [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / scaling["factor"])).astype(np.float32)


def byte_level_vocabulary():
    """GPT-2's spelling: a byte that is no printable character takes the next character from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    spelled = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [*CONTROL, *spelled, *WORDS],
        "tokenizer.ggml.merges": ["h e", "l l", "he ll", "hell o"],
        "tokenizer.ggml.token_type": [3] * len(CONTROL) + [1] * (256 + len(WORDS)),
    }


def sentencepiece_vocabulary():
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "b"],
        "tokenizer.ggml.scores": [0.0] * (VOCABULARY - 4) + [-2.0, -3.0, -1.0, -4.0],
        "tokenizer.ggml.token_type": [3] * len(CONTROL) + [6] * 256 + [1] * 4,
    }


def ids_of_bytes(data):
    return [len(CONTROL) + byte for byte in data]


def write_model(path, architecture="llama", tensors=None, metadata=(), formats=(), vocabulary=None, **writer_options):
    """Returns the values that the file holds. `formats` maps parts of tensors' names to formats; the rest are F32.

    "{}" in a key of `metadata` is the architecture, and a value of None leaves the key out.
    """
    tensors = random_tensors(architecture) if tensors is None else tensors
    values = {
        "{}.block_count": sum(name.endswith("ffn_norm.weight") for name in tensors),
        "{}.context_length": CONTEXT,
        "{}.embedding_length": WIDTH,
        "{}.feed_forward_length": FEED_FORWARD,
        "{}.attention.head_count": HEADS,
        "{}.attention.head_count_kv": KV_HEADS,
        "{}.attention.key_length": HEAD_DIM,
        "{}.attention.value_length": HEAD_DIM,
        "{}.attention.layer_norm_rms_epsilon": 1e-5,
        "{}.rope.freq_base": 10000.0,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": TEMPLATE,
    }
    values |= (byte_level_vocabulary() if vocabulary is None else vocabulary) | dict(metadata)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in values.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key.format(architecture), value)
    held = {}
    for name, array in tensors.items():
        format = next((T[format] for part, format in dict(formats).items() if part in name), T.F32)
        format = format if array.ndim == 2 else T.F32
        blocks = gguf.quants.quantize(array, format)
        writer.add_tensor(name, blocks, raw_dtype=format)
        held[name] = gguf.quants.dequantize(blocks, format).astype(np.float32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def transformers_logits(architecture, tensors, ids, **options):
    """Those of Transformers' model with these values from a file."""
    import torch
    import transformers

    layers = sum(name.endswith("ffn_norm.weight") for name in tensors)
    sizes = dict(vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=FEED_FORWARD, num_hidden_layers=layers)
    sizes |= dict(num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, head_dim=HEAD_DIM, rms_norm_eps=1e-5)
    sizes |= dict(max_position_embeddings=CONTEXT, tie_word_embeddings=False)
    config = transformers.AutoConfig.for_model(architecture.replace("gemma3", "gemma3_text"), **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    names = gguf.get_tensor_name_map({name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[architecture], layers)
    tensors = {"output.weight": tensors["token_embd.weight"]} | tensors
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            array = tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))]
            if architecture == "llama" and re.search(r"[qk]_proj", name):  # from pairs of neighbours to two halves
                array = array.reshape(-1, config.head_dim // 2, 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            is_offset = architecture == "gemma3" and "norm" in name  # a file holds 1 + the weight
            parameter.copy_(torch.tensor(array - is_offset))
        return model(torch.tensor([ids])).logits[0].numpy()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(len(CONTROL), VOCABULARY, count).tolist()


def write_speaker(path, text):
    """A model that follows each byte of `text` with the next, and the last with an end. It answers a chat with it all.

    Its layer adds nothing, and its output layer maps each token's embedding to the token after it.
    """
    tensors = random_tensors(layers=1)
    for name in ("blk.0.attn_output", "blk.0.ffn_down", "token_embd", "output"):
        tensors[f"{name}.weight"][:] = 0
    chain = [CONTROL.index("<|im_start|>"), *ids_of_bytes(text.encode()), CONTROL.index("<|im_end|>")]
    for channel, (id, following) in enumerate(itertools.pairwise(chain)):
        tensors["token_embd.weight"][id, channel] = tensors["output.weight"][following, channel] = 1
    write_model(path, tensors=tensors)
