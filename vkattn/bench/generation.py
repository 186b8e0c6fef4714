"""The benchmark's language model in Transformers, which runs on the CPU but for attention and its cache."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from vkattn import reference
from vkattn.bench.forward import libraries
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Trial
from vkattn.bench.timing import repeated
from vkattn.bench.work import Generation, Work

CPU_THREADS = 8
_HEAD_SIZE, _GROUP = 64, 3


def generation_trial(work: Generation, implementation: str, new_cache: Callable[[], Any] | None = None) -> Trial:
    """Greedy `generate`, with its prompt, on a Llama of random fp32 weights and SmolLM2's proportions."""
    torch, transformers = libraries()
    torch.manual_seed(0)
    heads = work.width // _HEAD_SIZE
    config = transformers.LlamaConfig(
        vocab_size=work.vocabulary,
        hidden_size=work.width,
        intermediate_size=work.width * 8 // 3,
        num_hidden_layers=work.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // _GROUP,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.set_attn_implementation(implementation)
    prompt = torch.randint(3, work.vocabulary, (1, work.prompt))

    def generate(tokens: int = work.generated, **options: Any) -> Any:
        options |= {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
        if new_cache is not None:
            options["past_key_values"] = new_cache()
        with warnings.catch_warnings():  # 5.27 calls it `cache`, which older releases do not know
            warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
            return model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, **options)

    def error() -> float:
        """Of each step's logits, against one eager pass over the same tokens."""
        got = generate(output_logits=True, return_dict_in_generate=True)
        model.set_attn_implementation("eager")
        with torch.no_grad():
            want = model(got.sequences[:, :-1]).logits[0, work.prompt - 1 :]
        model.set_attn_implementation(implementation)
        return reference.relative_error(torch.cat(got.logits).numpy(), want.numpy())

    generate(2)
    return Trial(repeated(generate), 1, error)


class DeviceCacheRunner:
    """`attn_implementation="vkattn"` with a `DeviceCache`."""

    def __init__(self, index: int) -> None:
        torch, transformers = libraries()
        from vkattn.integrations.transformers import DeviceCache, register

        torch.set_num_threads(CPU_THREADS)
        register(device=index)
        self._new_cache = lambda: DeviceCache(device=index)
        self.description = f"PyTorch {torch.__version__}, Transformers {transformers.__version__}"

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        assert isinstance(work, Generation)
        return [generation_trial(work, "vkattn", self._new_cache)]

    def release(self) -> None:
        """Each cache ends with its call."""
