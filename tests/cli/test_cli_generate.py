"""`vkattn generate`."""

import io
import os
import re
import signal
import subprocess
import sys

import pytest
from command_line import vkattn_command
from tiny_models import tokenizer_or_skip, write_model, write_speaker

pytestmark = pytest.mark.once


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def speaker(tmp_path):
    tokenizer_or_skip()
    write_speaker(tmp_path / "speaker.gguf", "añ😀!")
    return tmp_path / "speaker.gguf"


def test_text_goes_to_standard_output_and_the_speed_to_standard_error(speaker):
    done = vkattn_command("generate", speaker, "--prompt", "hello a")
    assert (done.status, done.out) == (0, "ñ😀!\n")
    assert re.fullmatch(r"3 tokens of prompt in [\d.]+ s; 7 generated at [\d.,]+ tokens/s\n", done.err)


def test_the_prompt_may_be_standard_input_or_a_message(speaker, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n"))
    assert vkattn_command("generate", speaker, "-n", 2).out == "ñ\n"
    assert vkattn_command("generate", speaker, "-p", "hello", "--chat").out == "añ😀!\n"


def test_a_terminal_holds_a_chat_that_remembers(speaker, monkeypatch):
    monkeypatch.setattr(sys, "stdin", Terminal("hello\n\nagain\n"))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    done = vkattn_command("generate", speaker, "--system", "x")
    assert (done.status, done.out) == (0, "añ😀!\n" * 2)
    assert re.findall(r"(\d+) tokens of prompt", done.err) == ["20", "52"]
    assert "Loading" in done.err and "Reading the prompt" in done.err


def test_a_seed_repeats_the_draws_and_a_full_context_is_told(speaker):
    options = ["-p", "a", "--temperature", 50, "--top-k", 100, "--top-p", 0.9, "--context", 8]
    first, again, other = (vkattn_command("generate", speaker, *options, "--seed", seed) for seed in (1, 1, 2))
    assert first.out == again.out != other.out
    assert "the context of 8 tokens is full" in first.err + other.err


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--top-p", 2], "top_p is 2.0"), (["--context", 2], "past the context of 2"), (["-p", ""], "prompt is empty")],
)
def test_a_fault_is_one_line(speaker, options, message):
    done = vkattn_command("generate", speaker, "-p", "abc", *options)
    assert (done.status, done.out) == (1, "")
    assert done.err.startswith("error: ") and message in done.err and "\n" not in done.err


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("status", [130, 141], ids=["ctrl-c", "closed pipe"])
def test_it_ends_cleanly(tmp_path, status):
    tokenizer_or_skip()
    write_model(
        tmp_path / "model.gguf", metadata={"tokenizer.ggml.eos_token_id": None, "tokenizer.ggml.token_type": None}
    )
    command = [sys.executable, "-m", "vkattn", "generate", tmp_path / "model.gguf", "-p", "a", "--context", "30000"]
    with subprocess.Popen(
        [*command, "--temperature", "9"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as process:
        assert process.stdout.read(10)
        process.send_signal(signal.SIGINT) if status == 130 else process.stdout.close()
        assert process.wait(60) == status
        assert re.fullmatch(rb"(1 tokens of prompt .*\n)?", process.stderr.read())
