"""`vkattn generate`."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from typer import Argument, Exit, Option

from vkattn.cli.device_options import Backend, Selector
from vkattn.errors import InvalidArgumentError
from vkattn.models import Model, load
from vkattn.models.arguments import sampling_of, seeds_of
from vkattn.runtime.device import Device

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def generate_text(
    model: Annotated[Path, Argument(help="A GGUF file, or any shard of one.")],
    prompt: Annotated[str | None, Option("--prompt", "-p", help="By default standard input, or a chat.")] = None,
    chat: Annotated[bool, Option("--chat", help="Answer the prompt as a message, instead of continuing it.")] = False,
    system: Annotated[str | None, Option(help="A system message. It implies --chat.")] = None,
    max_tokens: Annotated[
        int | None, Option("--max-tokens", "-n", min=0, help="By default, until the end or a full context.")
    ] = None,
    temperature: Annotated[float, Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(help="Draw from only so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from the likeliest tokens that have this probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    context: Annotated[int | None, Option(help="The most tokens, prompt included; 4,096 by default.")] = None,
    cache_dtype: Annotated[str, Option(help="float16, bfloat16, float32, q8_0 or q4_0.")] = "float16",
    device: Selector = None,
    backend: Backend = None,
) -> None:
    """Continue a prompt, or hold a chat, with a GGUF language model."""
    sampling_of(temperature, top_k, top_p), seeds_of(seed, 1)  # a wrong flag should not cost a load
    options = dict(max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    messages = [] if system is None else [_message("system", system)]
    try:
        if prompt is None and not sys.stdin.isatty():
            prompt = _read_standard_input()
        with Device(device, backend=backend) as opened:
            with _progress_bar("Loading") as progress:
                loaded = load(model, context, cache_dtype, opened, progress=progress)
            if prompt is None:
                _hold_chat(loaded, messages, options)
            else:
                _answer(loaded, [*messages, _message("user", prompt)] if chat or messages else prompt, options)
    except KeyboardInterrupt:
        raise Exit(_INTERRUPTED) from None
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more at exit
        raise Exit(_PIPE_CLOSED) from None


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _read_standard_input() -> str:
    """Without the one newline that `echo` and editors end a text with."""
    try:
        return sys.stdin.read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"standard input is not {error.encoding} text") from None


def _hold_chat(model: Model, messages: list[dict[str, str]], options: dict[str, Any]) -> None:
    if model.tokenizer.chat_template is None:
        raise InvalidArgumentError("the model has no chat template; give it text to continue with --prompt")
    print("Ctrl-D or Ctrl-C ends the chat.", file=sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            print(file=sys.stderr)
            return
        if line.strip():
            messages.append(_message("user", line.strip()))
            messages.append(_message("assistant", _answer(model, messages, options)))


def _answer(model: Model, prompt: Any, options: dict[str, Any]) -> str:
    """Print the text as it comes, and then the speed."""
    tokenizer = model.tokenizer
    prompt_ids = tokenizer.encode(prompt)
    start, arrivals, pieces = time.perf_counter(), [], []

    def timed_ids() -> Iterator[int]:
        with _progress_bar("Reading the prompt") as progress:
            ids = model.tokens(prompt_ids, **options, stop=tokenizer.end_ids, reuse=True, progress=progress)
            id = next(ids, None)
        while id is not None:
            arrivals.append(time.perf_counter())
            yield id
            id = next(ids, None)

    encoding = sys.stdout.encoding or "utf-8"
    try:
        for piece in tokenizer.pieces(timed_ids()):
            pieces.append(piece)
            print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        if arrivals:
            print(flush=True)
            report = f"{len(prompt_ids):,} tokens of prompt in {arrivals[0] - start:.2f} s; {len(arrivals):,} generated"
            if len(arrivals) > 1:
                report += f" at {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):,.1f} tokens/s"
            print(report, file=sys.stderr)
    if len(prompt_ids) + len(arrivals) > model.context:
        print(f"note: the context of {model.context:,} tokens is full; --context sets it", file=sys.stderr)
    return "".join(pieces)


@contextlib.contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """On standard error, if that is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
