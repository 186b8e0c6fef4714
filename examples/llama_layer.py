"""A Llama decoder layer that stays on the device: one replay for each token, checked against Transformers' layer."""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaModel

import vkattn

HIDDEN, KV_HEADS, HEAD_DIM, TOKENS = 128, 2, 32, 6
model = LlamaModel(LlamaConfig(num_hidden_layers=1, hidden_size=HIDDEN, num_attention_heads=4, num_key_value_heads=2))
model.norm = torch.nn.Identity()
weights = {name.split(".")[-2]: value.numpy() for name, value in model.layers[0].state_dict().items()}
w = {name: vkattn.QuantizedWeight.from_bytes(x, x.shape, "F32") for name, x in weights.items() if x.ndim == 2}
gains = {name: vkattn.to_device(x) for name, x in weights.items() if x.ndim == 1}
cache = vkattn.KVCache(1, KV_HEADS, HEAD_DIM, dtype="float32", capacity=TOKENS)
swiglu = vkattn.elementwise(lambda gate, up: gate / (1 + np.exp(-gate)) * up)


def layer(x, positions):
    h = vkattn.rms_norm(x, gains["input_layernorm"])
    q, k, v = (vkattn.linear(h, w[f"{name}_proj"]).reshape(*x.shape[:2], -1, HEAD_DIM) for name in "qkv")
    cache.append(vkattn.rope(k, positions, layout="bshd"), v, layout="bshd")
    heads = cache.attend(vkattn.rope(q, positions, layout="bshd"), layout="bshd")
    x = x + vkattn.linear(heads.reshape(x.shape), w["o_proj"])
    h = vkattn.rms_norm(x, gains["post_attention_layernorm"])
    return x + vkattn.linear(swiglu(vkattn.linear(h, w["gate_proj"]), vkattn.linear(h, w["up_proj"])), w["down_proj"])


embeddings = 0.05 * torch.randn(1, TOKENS, HIDDEN)
inputs, position = vkattn.to_device(embeddings), vkattn.zeros(1, "int32")
with cache.device.capture() as step:
    y = layer(vkattn.embedding(position, inputs[0])[None], position)
    position += 1
for _ in range(TOKENS):
    step.replay()
want = model(inputs_embeds=embeddings).last_hidden_state[:, -1:].detach().numpy()
print(f"relative error {np.linalg.norm(y.numpy() - want) / np.linalg.norm(want):.1e}")
