"""`vkattn run`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from vkattn.cli.array_files import check_target, read_arrays, write_arrays
from vkattn.cli.device_options import Backend, Selector
from vkattn.dtypes import HostArray
from vkattn.errors import InvalidArgumentError
from vkattn.ops.attention.api import attention
from vkattn.runtime.device import Device

_REQUIRED = ("q", "k", "v")
_SCALARS = ("scale", "causal", "softcap")
_ARRAYS = ("mask", "bias", "q_offset", "kv_lens", "window", "sinks", "alibi_slopes", "block_table")


def run_attention(
    inputs: Annotated[Path, Argument(help="An .npz or .safetensors file with q, k and v, and any option by its name.")],
    out: Annotated[Path, Option("--out", "-o", help="The .npz or .safetensors file for `out`, and `lse`.")],
    causal: Annotated[bool | None, Option("--causal/--no-causal", help="Hide the keys after each query.")] = None,
    scale: Annotated[float | None, Option(help="1/sqrt(head size) by default.")] = None,
    q_offset: Annotated[str | None, Option(help="The first query's position: one, or one per item.")] = None,
    kv_lens: Annotated[str | None, Option(help="Each item's number of keys, with commas.")] = None,
    window: Annotated[str | None, Option(help="LEFT,RIGHT; `none` is no bound.")] = None,
    softcap: Annotated[float | None, Option(help="c turns a score s into c*tanh(s/c).")] = None,
    sinks: Annotated[str | None, Option(help="One logit per head, with commas.")] = None,
    alibi_slopes: Annotated[str | None, Option(help="One slope per head, with commas.")] = None,
    layout: Annotated[str, Option(help="bhsd or bshd.")] = "bhsd",
    return_lse: Annotated[bool, Option("--return-lse", help="Also write the log of the denominator.")] = False,
    kernel: Annotated[str, Option(help="auto, or one that `vkattn devices` lists.")] = "auto",
    device: Selector = None,
    backend: Backend = None,
) -> None:
    """Compute attention on the arrays in a file. A flag overrides the file's value."""
    flags: dict[str, Any] = {
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "q_offset": _numbers("--q-offset", q_offset, int, "integers"),
        "kv_lens": _numbers("--kv-lens", kv_lens, int, "integers"),
        "window": _numbers("--window", window, _bound, "two integers or `none`"),
        "sinks": _numbers("--sinks", sinks, float, "numbers"),
        "alibi_slopes": _numbers("--alibi-slopes", alibi_slopes, float, "numbers"),
    }
    check_target(out)
    arrays, unused = read_arrays(inputs, _REQUIRED + _SCALARS + _ARRAYS)
    if missing := [name for name in _REQUIRED if name not in arrays]:
        held = ", ".join(map(repr, [*arrays, *unused][:20])) or "nothing"
        raise InvalidArgumentError(f"{inputs} has no {' or '.join(map(repr, missing))}; it holds {held}")
    if out.exists() and out.samefile(inputs):
        raise InvalidArgumentError(f"-o is {out}, the input file; name another")
    arguments = {name: _argument(name, array) for name, array in arrays.items() if flags.get(name) is None}
    arguments |= {name: value for name, value in flags.items() if value is not None}
    for name in ("q_offset", "kv_lens"):  # one value serves every item
        if getattr(arguments.get(name), "shape", None) == (1,) or len(flags[name] or ()) == 1:
            arguments[name] = arguments[name][0]

    with Device(device, backend=backend) as opened:
        result = attention(**arguments, layout=layout, return_lse=return_lse, kernel=kernel, device=opened)
    write_arrays(out, {"out": result[0], "lse": result[1]} if return_lse else {"out": result})
    if unused:  # one of them may be a misspelt option
        print(f"note: ignored {', '.join(map(repr, unused[:20]))} in {inputs}", file=sys.stderr)


def _argument(name: str, array: HostArray) -> Any:
    if name == "window":
        return [None if side == -1 else side for side in array.ravel()[:3].tolist()]
    if name not in _SCALARS:
        return array
    if array.size != 1:
        raise InvalidArgumentError(f"{name} has shape {array.shape}; save a single value")
    value = array.item()
    return bool(value) if name == "causal" and value in (0, 1) else value


def _numbers(flag: str, text: str | None, parse: Callable[[str], Any], wanted: str) -> Any:
    try:
        return None if text is None else [parse(word) for word in text.split(",")]
    except ValueError:
        raise InvalidArgumentError(f"{flag} is {text!r}; pass {wanted}, separated by commas") from None


def _bound(word: str) -> int | None:
    return None if word.strip().lower() in ("", "none", "-1") else int(word)
