"""Time vkattn beside each peer that is present, in one run. docs/performance.md describes the method."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer
from benchmark_peers.ggml import GgmlRunner
from benchmark_peers.llama_cpp import LlamaCppRunner
from benchmark_peers.ncnn_sdpa import NcnnRunner
from benchmark_peers.torch_cuda import FlexRunner, TorchRunner
from benchmark_peers.torch_eager import EagerCpuRunner, EagerCudaRunner

from vkattn.bench import suite
from vkattn.bench.subject import Subject
from vkattn.cli import bench
from vkattn.errors import InvalidArgumentError, VkattnError

# Peers round more than vkattn does. This tells a wrong result from a rough one.
TOLERANCE = 3e-2
PEERS = (
    "flash",
    "cudnn",
    "efficient",
    "flex",
    "ggml",
    "ggml-khr",
    "ggml-scalar",
    "ncnn",
    "llama.cpp",
    "torch-cpu",
    "torch-cuda",
)


def peer_subjects(index: int, device_name: str, ggml_libs: Path) -> dict[str, Subject]:
    def torch(name: str, backend: str, processes: int) -> Subject:
        return Subject(name, functools.partial(TorchRunner, backend, device_name), {}, TOLERANCE, processes)

    def ggml(name: str, processes: int, *disabled: str) -> Subject:
        environment = {"GGML_VK_VISIBLE_DEVICES": str(index), "GGML_NO_BACKTRACE": "1"}
        environment |= {f"GGML_VK_DISABLE_{path}": "1" for path in disabled}
        return Subject(name, functools.partial(GgmlRunner, ggml_libs, device_name), environment, TOLERANCE, processes)

    subjects = (
        torch(suite.FLASH, "FLASH_ATTENTION", 1),
        torch(suite.CUDNN, "CUDNN_ATTENTION", 2),
        torch(suite.EFFICIENT, "EFFICIENT_ATTENTION", 1),
        # Its processes compile side by side, so Inductor needs no pool of its own.
        Subject(
            suite.FLEX, functools.partial(FlexRunner, device_name), {"TORCHINDUCTOR_COMPILE_THREADS": "1"}, TOLERANCE, 5
        ),
        ggml(suite.GGML, 6),
        ggml(suite.GGML_KHR, 2, "COOPMAT2"),
        ggml(suite.GGML_SCALAR, 2, "COOPMAT2", "COOPMAT"),
        Subject(suite.NCNN, functools.partial(NcnnRunner, device_name), {}, TOLERANCE),
        Subject(
            suite.LLAMA_CPP,
            functools.partial(LlamaCppRunner, ggml_libs.parent / "bin", device_name),
            {"GGML_VK_VISIBLE_DEVICES": str(index)},
        ),
        Subject(suite.TORCH_CPU, EagerCpuRunner, {}, TOLERANCE),
        Subject(suite.TORCH_CUDA, functools.partial(EagerCudaRunner, device_name), {}, TOLERANCE),
    )
    return dict(zip(PEERS, subjects, strict=True))


def main(
    peers: Annotated[str, typer.Option(help=f"Some of {', '.join(PEERS)}, or none.")] = ",".join(PEERS),
    ggml_libs: Annotated[Path, typer.Option(help="Holds libggml-base and libggml-vulkan.")] = Path(sys.prefix, "lib"),
    only: bench.Only = None,
    device: bench.Selector = None,
    size: bench.Size = None,
    out: bench.Out = Path("benchmark"),
    timeout: bench.Timeout = 90,
    models: bench.Models = None,
) -> None:
    """Time vkattn beside PyTorch, ggml, llama.cpp and ncnn. Redraw the files with `vkattn bench --redraw`."""
    index, capabilities = bench.find_device(device)
    subjects = peer_subjects(index, capabilities.name, ggml_libs.resolve())
    chosen = [] if peers == "none" else bench.split_names(peers)
    if unknown := set(chosen) - set(PEERS):
        raise InvalidArgumentError(f"there is no peer {min(unknown)!r}; choose from {', '.join(PEERS)}, or none")
    bench.measure(index, capabilities, size, only, [subjects[name] for name in chosen], out, timeout, models or ())


if __name__ == "__main__":
    try:
        typer.run(main)
    except VkattnError as error:
        sys.exit(f"error: {error}")
