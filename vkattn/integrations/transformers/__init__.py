"""Hugging Face Transformers: after `register()`, models take `attn_implementation="vkattn"`."""

import functools
from collections.abc import Iterable

from transformers import AttentionInterface, AttentionMaskInterface

from vkattn import ArgumentTypeError, Device, DeviceInfo
from vkattn.integrations.transformers._attention import Settings, attention_forward
from vkattn.integrations.transformers._cache import DeviceCache
from vkattn.integrations.transformers._masks import make_mask
from vkattn.integrations.transformers._models import explain_closed_tables

__all__ = ["DeviceCache", "register"]


def register(
    name: str = "vkattn",
    *,
    device: Device | DeviceInfo | int | str | None = None,
    kernel: str = "auto",
    ignore: Iterable[str] = (),
    bool_masks_hide: bool = False,
) -> None:
    """Make `name` a value of `attn_implementation`.

    `device` and `kernel` are those of `vkattn.attention`. An argument that a model passes, that vkattn does not know
    and that could change the result is refused, unless `ignore` names it. So is a bool mask that the model itself
    makes, on which "eager" and "sdpa" disagree, unless `bool_masks_hide` asks for the result of "sdpa".
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(f"name is {name!r}; pass a string")
    try:
        ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
    except TypeError:
        raise ArgumentTypeError(f"ignore is {ignore!r}; pass the names of arguments") from None
    if not isinstance(bool_masks_hide, bool):
        raise ArgumentTypeError(f"bool_masks_hide is {bool_masks_hide!r}; pass True or False")
    settings = Settings(device, kernel, ignored, bool_masks_hide)
    AttentionInterface.register(name, functools.partial(attention_forward, settings))
    # An implementation with no mask function is given no mask, not even for padding.
    AttentionMaskInterface.register(name, make_mask)
    explain_closed_tables(name)
