"""Runs `trl-lens` in this process, through the entry point that users get."""

import contextlib
import io
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from trl_lens.cli import main


def run_command(*arguments, status=0):
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["trl-lens", *map(str, arguments)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit,
    ):
        main()
    assert exit.value.code == status, stderr.getvalue()
    return SimpleNamespace(stdout=stdout.getvalue(), stderr=stderr.getvalue())
