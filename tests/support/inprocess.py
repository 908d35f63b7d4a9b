"""Runs autotune's command line in the test's own process, which saves the seconds that its imports take."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from unittest import mock

from fake_vllm import EXECUTABLE

from autotune.cli import main

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ONE_LAUNCH = ("--trials", "1", "--concurrency", "2", "--relaunch")


def invoke(project, *arguments, status=0):
    """Like `Project.run`."""
    stdout, stderr = io.StringIO(), io.StringIO()
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    with (
        contextlib.chdir(project.folder),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        mock.patch.dict(os.environ, project.env),
        mock.patch.object(sys, "argv", ["autotune", *map(str, arguments)]),
    ):
        try:
            main()
        except SystemExit as ending:
            code = ending.code or 0
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    assert status in (None, code), stdout.getvalue() + stderr.getvalue()
    return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.getvalue())


def study(project, *options, serve=(), status=0):
    """A study of one trial, unless the options say otherwise."""
    return invoke(project, *project.study_arguments(*ONE_LAUNCH, *options, serve=serve), status=status)


def show(project, *options):
    return json.loads(invoke(project, "show", "--json", *options).stdout)


def packaged_engine(folder, version="0.32.0"):
    """The fake engine, laid out as pip installs vLLM, so that autotune does not take it for a wrapper."""
    (folder / f"lib/python3.11/site-packages/vllm-{version}.dist-info").mkdir(parents=True)
    script = folder / "bin/vllm"
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\n# vllm.entrypoints\nexec "{EXECUTABLE}" "$@"\n')
    script.chmod(0o755)
    return script
