"""Generates text with attention and the KV cache on a Vulkan device. Needs `pip install torch transformers`."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import vkattn
from vkattn.integrations.transformers import DeviceCache, register

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
arguments = parser.parse_args()

register()
model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="vkattn", dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
chat = [{"role": "user", "content": arguments.prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")

print(f"Attention runs on {vkattn.default_device().name}.")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(
    **inputs, past_key_values=DeviceCache(), max_new_tokens=arguments.tokens, do_sample=False, streamer=streamer
)
