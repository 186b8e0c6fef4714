"""ncnn's Vulkan SDPA layer. Its wheel has no device arrays, so only the whole call can be timed: host to host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vkattn.bench.data import attention_data
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Trial
from vkattn.bench.timing import repeated
from vkattn.bench.work import Attention, Work

_NETWORK = """7767517
4 4
Input q 0 1 q
Input k 0 1 k
Input v 0 1 v
SDPA attention 3 1 q k v out
"""


class NcnnRunner:
    def __init__(self, device_name: str) -> None:
        import ncnn

        names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
        if device_name not in names:
            raise LookupError(f"ncnn does not see {device_name}")
        self._ncnn, self._index = ncnn, names.index(device_name)
        self._networks: list[Any] = []
        self.description = f"ncnn {ncnn.__version__}, fp16 storage"

    def release(self) -> None:
        while self._networks:
            self._networks.pop().clear()

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        assert isinstance(work, Attention) and work.batch == 1
        *arrays, check = attention_data(work)
        network = self._network()
        results: list[Any] = []

        def call() -> None:
            with network.create_extractor() as extractor:
                for name, array in zip("qkv", arrays, strict=True):
                    extractor.input(name, self._ncnn.Mat(np.asarray(array)[0]))
                status, result = extractor.extract("out")
            if status != 0:
                raise RuntimeError(f"ncnn failed with status {status}")
            results[:] = [result]

        call()
        return [Trial(repeated(call), 1, lambda: check(np.array(results[0])[None]))]

    def _network(self) -> Any:
        """With fp16 storage, which is ncnn's default and its fastest."""
        network = self._ncnn.Net()
        self._networks.append(network)
        network.opt.use_vulkan_compute = network.opt.use_fp16_packed = network.opt.use_fp16_storage = True
        network.opt.use_bf16_packed = network.opt.use_bf16_storage = False
        network.set_vulkan_device(self._index)
        if network.load_param_mem(_NETWORK) or network.load_model(self._ncnn.DataReaderFromEmpty()):
            raise RuntimeError("ncnn could not load an SDPA layer")
        if not (network.opt.use_vulkan_compute and network.layers()[-1].support_vulkan):
            raise LookupError("this ncnn has no Vulkan SDPA layer")
        return network
