"""`python conda_install.py PREFIX SPEC...`, run in the environment that has py-rattler."""

import asyncio
import os
import sys

import rattler


async def install(prefix: str, *specs: str) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
    os._exit(0)  # rattler's threads outlive the interpreter, and sometimes crash an orderly exit


if __name__ == "__main__":
    asyncio.run(install(*sys.argv[1:]))
