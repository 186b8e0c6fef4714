"""`make demo`."""

import os
import subprocess
from pathlib import Path

from tools.harness import environments, vulkan_stack
from tools.harness.shell import ROOT, SetupError, run, say
from tools.harness.vulkan_stack import Variables


def run_demo() -> bool:
    python = environments.python_in(environments.for_demo())
    variables = {} if _has_device(python) else _install_lavapipe()
    return subprocess.call([python, ROOT / "examples" / "demo.py"], env={**os.environ, **variables}) == 0


def _has_device(python: Path) -> bool:
    try:
        run(python, "-m", "vkattn", "devices")
    except SetupError:
        return False
    return True


def _install_lavapipe() -> Variables:
    say("No Vulkan driver was found. Installing lavapipe, which runs Vulkan on the CPU.")
    try:
        return vulkan_stack.system_lavapipe()
    except SetupError as error:
        say(f"It cannot be installed for the whole system: {error}")
    variables = vulkan_stack.current_lavapipe() | vulkan_stack.loader_and_layer()
    exports = " ".join(f"{name}='{variables[name]}'" for name in ("VK_DRIVER_FILES", "LD_LIBRARY_PATH"))
    say(f"Using a private copy. For your own programs: export {exports}")
    return variables
