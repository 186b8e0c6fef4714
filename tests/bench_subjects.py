"""Made-up subjects for the benchmark's tests. They live in a module so that worker processes can import them."""

import os
import time

from vkattn.bench.subject import Trial


def trial(seconds, error=0.0, way=""):
    return Trial(lambda rounds: rounds * 4 * seconds, 4, lambda: error, way)


class Scripted:
    """Does to each linear work what its format says."""

    description = "scripted"

    def prepare(self, work, sizes):
        if work.format == "Q4_K":
            raise ValueError("no such kernel")
        return {
            "Q5_K": [trial(3e-3, way="slow"), trial(2e-3, way="fast"), trial(1e-3, 0.5, "fastest, but wrong")],
            "Q6_K": [trial(1e-3, float("nan"))],
            "Q5_1": [Trial(lambda rounds: os._exit(1), 1, lambda: 0.0)],
            "Q8_0": [Trial(lambda rounds: time.sleep(60), 1, lambda: 0.0)],
            "F16": [trial(float(os.environ["SCRIPTED_SECONDS"]))],
        }[work.format]

    def release(self):
        pass


def absent():
    raise ImportError("no such library")
