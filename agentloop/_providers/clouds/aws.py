"""Bedrock's addresses, and signing with botocore's credentials."""

import functools
import logging
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from agentloop._providers.clouds import environment, required
from agentloop._providers.credentials import RECHECK_SECONDS, CloudCredentials, Loaded, Signer
from agentloop._types.exceptions import missing_extra

_REGION = r"[a-z]+(?:-[a-z]+)+-\d+"
_HOST = re.compile(rf"bedrock-runtime(?:-fips)?\.({_REGION})\.amazonaws\.com(?:\.cn)?")
_ADVICE = (
    "Set AWS_BEARER_TOKEN_BEDROCK, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
    "or run with an IAM role."
)

# At DEBUG, botocore logs the request that it signs, with the session token.
_signing = ContextVar("agentloop_signing", default=False)
logging.getLogger("botocore.auth").addFilter(lambda record: not _signing.get())


def locate(variables: Mapping[str, str], url: str | None) -> tuple[str, str]:
    if url and "AWS_BEARER_TOKEN_BEDROCK" in variables:
        return url, ""  # only a signature needs the region
    names = "AWS_REGION", "AWS_DEFAULT_REGION"
    region = required(variables, *names, example="us-east-1", form=_REGION)
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return url or f"https://bedrock-runtime.{region}.{domain}", region


def region_of(host: str) -> str | None:
    return match[1] if (match := _HOST.fullmatch(host)) else None


def credentials(region: str) -> CloudCredentials:
    return _credentials(region, environment("AWS_"))


@functools.lru_cache(maxsize=32)
def _credentials(region: str, variables: object) -> CloudCredentials:
    found: Any = None

    def load(renew: bool) -> Loaded:
        nonlocal found
        try:
            from botocore.exceptions import NoCredentialsError
            from botocore.session import Session
        except ImportError:
            raise missing_extra("bedrock", "Signing requests to Bedrock") from None
        if found is None or renew:  # a new session also reads a rewritten credentials file
            found = Session().get_credentials()
        if found is None:
            raise NoCredentialsError
        frozen = found.get_frozen_credentials()
        expires = hasattr(found, "refresh_needed") and found.refresh_needed(2 * RECHECK_SECONDS)
        return Loaded(_signer(frozen, region), frozen, not expires)

    return CloudCredentials(load, "AWS", _ADVICE)


def _signer(frozen: Any, region: str) -> Signer:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    auth = SigV4Auth(frozen, "bedrock", region)

    def sign(url: str, headers: Mapping[str, str], body: bytes) -> Mapping[str, str]:
        signed = {n: v for n, v in headers.items() if n.startswith(("x-amz", "content-type"))}
        request = AWSRequest("POST", url, signed, body)
        token = _signing.set(True)
        try:
            auth.add_auth(request)
        finally:
            _signing.reset(token)
        return dict(request.headers.items())

    return sign
