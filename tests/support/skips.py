"""How a test skips for lack of something, and the hook that ends a run with what was lacking."""

import os
import platform
import sys
from collections import Counter

import pytest

_REFUSED = " cannot be downloaded: "


def need(there, what):
    """For what .ci/run installs, so that CI cannot pass without the test."""
    if not there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Install {what}.")


def on_x86_linux():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("They run only on x86-64 Linux.")


def downloaded(name, *patterns):
    """The folder of a hub's model. A refusal only skips, even in CI, and the end of the run names the test."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", *patterns])
    except Exception as error:  # The hub's client also lets the errors of its transports through.
        pytest.skip(f"{name}{_REFUSED}{error}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """It follows all of pytest's own summary but the last line."""
    result = yield
    reasons, refused = Counter(), []
    for report in terminalreporter.stats.get("skipped", ()):
        reason = report.longrepr[2].removeprefix("Skipped: ").strip().partition("\n")[0]
        if _REFUSED in reason:
            refused.append(f"{report.nodeid}: {reason[:120]}")
        else:
            reasons[reason] += 1
    if reasons:
        terminalreporter.section("skipped tests, and what they need")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:5}  {reason}")
    if refused:
        terminalreporter.section(f"{len(refused)} skipped because the hub refused a model or could not be reached")
        for line in sorted(refused):
            terminalreporter.line(line)
    return result
