"""Runs the `vkattn` command in this process, which is much quicker than starting Python."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from vkattn import ShaderCompileError
from vkattn.cli import main
from vkattn.compiler.toolchain import Toolchain


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def vkattn_command(*arguments):
    """An exception that would print a traceback escapes, and so fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["vkattn", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        main()
    code = end.value.code
    if isinstance(code, str):
        return Finished(1, out.getvalue(), err.getvalue() + code)
    return Finished(code or 0, out.getvalue(), err.getvalue())


def toolchain_or_skip():
    try:
        return Toolchain.find()
    except ShaderCompileError as error:
        pytest.skip(str(error))
