"""The options by which a command chooses its device."""

from typing import Annotated

from typer import Option

Selector = Annotated[str | None, Option(help="An index or a part of a name; see `vkattn devices`.")]
Backend = Annotated[str | None, Option(help="vulkan or kompute.")]
