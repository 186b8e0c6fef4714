"""The test configurations: each is the test suite on one driver, subgroup size or back end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tools.harness import environments, kompute, vulkan_stack
from tools.harness.shell import CACHE
from tools.harness.vulkan_stack import Variables


@dataclass(frozen=True)
class Configuration:
    name: str
    driver: Callable[[], Variables]
    variables: Mapping[str, str] = field(default_factory=dict)
    environment: Callable[[], Path] = environments.for_tests

    def set_up(self) -> tuple[Path, Variables]:
        """Its Python, and its variables. tests/conftest.py picks the tests by the configuration's name."""
        variables = {"VKATTN_TEST_CONFIG": self.name, "VKATTN_VALIDATION": "1", **self.variables}
        variables |= self.driver() | vulkan_stack.loader_and_layer()
        return environments.python_in(self.environment()), variables


def _subgroups_of(size: int) -> Variables:
    """Mesa's shader cache does not tell vector widths apart, and code cached for another one crashes."""
    return {"LP_NATIVE_VECTOR_WIDTH": str(32 * size), "MESA_SHADER_CACHE_DIR": str(CACHE / f"mesa-subgroup{size}")}


# Longest first, so that the cores finish together.
CONFIGURATIONS = (
    Configuration("current", vulkan_stack.current_lavapipe, _subgroups_of(8)),
    Configuration(
        "kompute", vulkan_stack.current_lavapipe, {"VKATTN_BACKEND": "kompute", **_subgroups_of(8)}, kompute.environment
    ),
    Configuration("debian", vulkan_stack.system_lavapipe),
    Configuration("swiftshader", vulkan_stack.swiftshader),
    Configuration("subgroup16", vulkan_stack.current_lavapipe, _subgroups_of(16)),
    Configuration("subgroup4", vulkan_stack.current_lavapipe, _subgroups_of(4)),
)
