"""The benchmark's shapes, for three classes of device."""

from dataclasses import dataclass

from vkattn.bench.work import Forward, Generation, Work, forces_a_route, on_device_time
from vkattn.integers import ceil_div, round_up
from vkattn.runtime.capabilities import Capabilities

_MIB = 1 << 20


@dataclass(frozen=True)
class Sizes:
    name: str
    width: int  # heads x head size, in prefill
    lengths: tuple[int, int, int]  # the last is also the number of tokens in each prefill
    ragged_length: int
    head_dims: tuple[int, int]
    other_head_dims: tuple[int, ...]
    heads: int  # of a model, in groups of four
    decodes: tuple[tuple[int, int], ...]  # batch, keys
    matrix: tuple[int, int]
    linear_tokens: tuple[int, int, int, int]
    rotation_bytes: int  # several times the largest cache
    # A graph holds this much arithmetic or reading, whichever comes first.
    graph_flops: int
    graph_bytes: int
    # ViT-B, BERT-base and Whisper-small's encoder, unless the device is too slow for them.
    encoders: tuple[Forward, ...] = (
        Forward("ViT", 8, 196, 768, 12),
        Forward("BERT", 32, 128, 768, 12),
        Forward("Whisper", 1, 1500, 768, 12),
    )
    generation: Generation = Generation(576, 30, 49152, 8, 32)  # SmolLM2-135M
    models: tuple[str, ...] = ()  # GGUF files

    def copies(self, work: Work) -> int:
        """How many copies of the inputs take turns, so that none is still cached when its turn comes."""
        return min(ceil_div(self.rotation_bytes, work.cost.nbytes), 64) if on_device_time(work) else 1

    def calls(self, work: Work) -> int:
        """The calls in one graph: the same for every implementation."""
        if forces_a_route(work):  # the ports are so much slower that one turn of the copies fills a graph
            return self.copies(work)
        flops, nbytes, _ = work.cost
        return round_up(min(ceil_div(self.graph_flops, flops), ceil_div(self.graph_bytes, nbytes)), self.copies(work))


LARGE = Sizes(
    name="large",
    width=2048,
    lengths=(1024, 4096, 16384),
    ragged_length=4001,
    head_dims=(64, 128),
    other_head_dims=(40, 80, 96, 256),
    heads=32,
    decodes=((1, 32768), (16, 8192)),
    matrix=(4096, 14336),
    linear_tokens=(1, 8, 64, 512),
    rotation_bytes=256 * _MIB,
    graph_flops=10**12,
    graph_bytes=4096 * _MIB,
)
MEDIUM = Sizes(
    name="medium",
    width=1024,
    lengths=(256, 1024, 4096),
    ragged_length=1001,
    head_dims=(64, 128),
    other_head_dims=(40, 80, 96, 256),
    heads=8,
    decodes=((1, 16384), (8, 4096)),
    matrix=(2048, 5632),
    linear_tokens=(1, 8, 64, 256),
    rotation_bytes=96 * _MIB,
    graph_flops=10**10,
    graph_bytes=128 * _MIB,
)
TINY = Sizes(
    name="tiny",
    width=64,
    lengths=(32, 64, 128),
    ragged_length=61,
    head_dims=(16, 32),
    other_head_dims=(24,),
    heads=4,
    decodes=((1, 512), (4, 128)),
    matrix=(256, 512),
    linear_tokens=(1, 4, 16, 32),
    rotation_bytes=_MIB // 8,
    graph_flops=10**6,
    graph_bytes=_MIB,
    encoders=(Forward("ViT", 2, 4, 64, 1), Forward("BERT", 2, 8, 64, 1), Forward("Whisper", 1, 8, 64, 1)),
    generation=Generation(192, 2, 128, 4, 4),
)
SIZES = {sizes.name: sizes for sizes in (LARGE, MEDIUM, TINY)}


def sizes_for(capabilities: Capabilities) -> Sizes:
    if capabilities.type == "software":
        return TINY
    roomy = capabilities.type == "discrete" and capabilities.limits.memory_bytes >= 7 << 30
    return LARGE if roomy else MEDIUM
