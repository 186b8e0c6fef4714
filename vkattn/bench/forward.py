"""The benchmark's PyTorch models, by the wall clock from CPU tensors to CPU tensors."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import vkattn
from vkattn import reference
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Trial
from vkattn.bench.timing import repeated
from vkattn.bench.work import Forward, Work
from vkattn.errors import UnsupportedError

_HEAD_SIZE, _PATCH = 64, 16
Inputs = dict[str, Any]


def libraries() -> tuple[Any, Any]:
    """PyTorch and Transformers."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise UnsupportedError(f'it needs {error.name}: pip install ".[transformers]"') from None
    return torch, transformers


def model_and_inputs(work: Forward) -> tuple[Any, Inputs]:
    """In fp32, and the same in every process."""
    import torch
    import transformers

    torch.manual_seed(0)
    width, layers, heads = work.width, work.layers, work.width // _HEAD_SIZE
    sizes = dict(hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, intermediate_size=4 * width)
    if work.model == "ViT":
        side = math.isqrt(work.tokens) * _PATCH
        model = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=side, patch_size=_PATCH))
        return model.eval(), {"pixel_values": torch.randn(work.batch, 3, side, side)}
    if work.model == "BERT":
        model = transformers.BertModel(transformers.BertConfig(**sizes))
        ids = torch.randint(model.config.vocab_size, (work.batch, work.tokens))
        lengths = torch.linspace(work.tokens, work.tokens // 2, work.batch)
        return model.eval(), {"input_ids": ids, "attention_mask": (torch.arange(work.tokens) < lengths[:, None]).long()}
    sizes = dict(d_model=width, encoder_layers=layers, encoder_attention_heads=heads, encoder_ffn_dim=4 * width)
    config = transformers.WhisperConfig(**sizes, max_source_positions=work.tokens)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return model.eval(), {"input_features": torch.randn(work.batch, config.num_mel_bins, 2 * work.tokens)}


def forward_trial(work: Forward, dtype: str, deploy: Callable[[Any], Callable[..., Any]]) -> Trial:
    """`deploy` makes a function of the model, which gives its outputs on the host with the hidden states first."""
    import torch

    exact, exact_inputs = model_and_inputs(work)
    kind = getattr(torch, dtype)
    function = deploy(copy.deepcopy(exact).to(kind))
    inputs = {name: each.to(kind) if each.is_floating_point() else each for name, each in exact_inputs.items()}
    results: list[Any] = []

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def call() -> None:
        results[:] = [function(**inputs)[0]]

    def error() -> float:
        """Of the last item, against eager PyTorch in fp32."""
        with torch.no_grad():
            want = exact(**{name: each[-1:] for name, each in exact_inputs.items()})[0]
        return reference.relative_error(results[0][-1:].float().numpy(), want.numpy())

    call()
    return Trial(repeated(call), 1, error)


class CompiledRunner:
    """`torch.compile(model, backend="vkattn")`, in fp16."""

    def __init__(self, index: int) -> None:
        torch, transformers = libraries()
        self._torch, self._index = torch, index
        self.description = f"PyTorch {torch.__version__}, Transformers {transformers.__version__}"

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        assert isinstance(work, Forward)
        options = {"backend": vkattn.integrations.torch.backend, "options": {"device": self._index}}
        return [forward_trial(work, "float16", lambda model: self._torch.compile(model, fullgraph=True, **options))]

    def release(self) -> None:
        self._torch.compiler.reset()
