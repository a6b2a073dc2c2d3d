"""Rules for the whole suite: no real provider is reachable, and under CI nothing is skipped."""

import os

import pytest
import structlog

_PROVIDER_VARIABLES = (
    *("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "AZURE_OPENAI_"),
    *("GROQ_", "OPENROUTER_", "DEEPSEEK_", "MISTRAL_", "OLLAMA_", "AWS_", "GCE_", "CLOUDSDK_"),
)

for name in list(os.environ):
    if name.startswith(_PROVIDER_VARIABLES):
        del os.environ[name]

# The cloud libraries read some of these on import. With them, neither looks for a metadata server
# or for the developer's own credentials.
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CONFIG": os.devnull,
}
os.environ.update(_OFFLINE)


@pytest.fixture(autouse=True)
def unconfigured_structlog():
    """`capture_logs` leaves structlog configured, which would hide later lines from `caplog`."""
    yield
    structlog.reset_defaults()


def _forbid_skip(report):
    if not report.skipped or not os.environ.get("AGENTLOOP_FORBID_SKIPS"):
        return report
    reason = str(report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longrepr)
    if "AGENTLOOP_RECORDINGS" not in reason:
        report.outcome = "failed"
        report.longrepr = f"AGENTLOOP_FORBID_SKIPS is set, and this did not run. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))
