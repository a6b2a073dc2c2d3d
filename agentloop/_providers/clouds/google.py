"""Vertex AI's addresses, and tokens from google-auth's default credentials."""

import functools
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from agentloop._providers.clouds import environment, required
from agentloop._providers.credentials import CloudCredentials, Loaded, bearer
from agentloop._types.exceptions import missing_extra

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_HOST = re.compile(r"([a-z0-9-]+-)?aiplatform(\.[a-z]+\.rep)?\.googleapis\.com")
_HOSTS = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
_ADVICE = (
    "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`, "
    "or run with a service account."
)


def locate(variables: Mapping[str, str], url: str | None) -> tuple[str, str]:
    project = required(variables, "GOOGLE_CLOUD_PROJECT", example="my-project", form=r"\w[\w.:-]*")
    location = required(
        variables, "GOOGLE_CLOUD_LOCATION", example="global or us-east5", form="[a-z][a-z0-9-]*"
    )
    host = _HOSTS.get(location, f"{location}-aiplatform")
    base = urlsplit(url or f"https://{host}.googleapis.com")
    path = f"{base.path.rstrip('/')}/projects/{project}/locations/{location}"
    return base._replace(path=path).geturl(), location


def region_of(host: str) -> str | None:
    return "" if _HOST.fullmatch(host) else None  # a token is valid in every region


def credentials(region: str) -> CloudCredentials:
    return _credentials(environment("GOOGLE_", "GCE_", "CLOUDSDK_"))


@functools.lru_cache(maxsize=8)
def _credentials(variables: object) -> CloudCredentials:
    found: Any = None

    def load(renew: bool) -> Loaded:
        nonlocal found
        try:
            import google.auth
            from google.auth.transport.requests import Request
        except ImportError:
            raise missing_extra("vertex", "Signing in to Vertex AI") from None
        current, found = found, None  # after a failure, read the credentials again
        request = Request()
        with request.session:
            if current is None or renew:
                current = google.auth.default(_SCOPES, request)[0]
            if not current.valid:
                current.refresh(request)
        found, project = current, current.quota_project_id
        signer = bearer(found.token, project and {"x-goog-user-project": project})
        return Loaded(signer, found.token, found.valid)

    return CloudCredentials(load, "Google Cloud", _ADVICE)
