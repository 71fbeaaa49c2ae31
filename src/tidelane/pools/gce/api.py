"""Google's client for Compute Engine, with its errors as `CloudError`."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from http.client import HTTPException
from typing import Any

from tidelane.model.specs.pool_gce import GcePoolSpec
from tidelane.pools.cloud.client import CloudError

Json = Mapping[str, Any]

ENDPOINT = "https://compute.googleapis.com/compute/v1/"
ENDPOINT_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE"
"""The one that gcloud reads."""
RETRIES = 3
TIMEOUT_S = 20

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_THROTTLED = ("rateLimitExceeded", "userRateLimitExceeded")


class ComputeApi:
    def __init__(self, spec: GcePoolSpec) -> None:
        import httplib2
        from google_auth_httplib2 import AuthorizedHttp
        from googleapiclient.discovery import build

        for name in ("googleapiclient", "google.auth"):  # They warn at every attempt.
            logging.getLogger(name).setLevel(logging.ERROR)
        credentials, project = _credentials(spec.credentials_file)
        if not (project := spec.project or project):
            raise CloudError('it has no project. Add one, like "project: my-project".')
        self.project: str = project
        self.endpoint = os.environ.get(ENDPOINT_VARIABLE) or ENDPOINT
        compute = build(
            "compute",
            "v1",
            http=AuthorizedHttp(credentials, httplib2.Http(timeout=TIMEOUT_S)),
            client_options={"api_endpoint": self.endpoint},
            static_discovery=True,
        )
        self._collection = cache(lambda name: getattr(compute, name)())

    def call(self, method: str, **arguments: Any) -> Json:
        """`method` is as the API's reference has it, such as `instances.insert`."""
        collection, _, verb = method.partition(".")
        make = getattr(self._collection(collection), verb)
        with _translated_errors(method):
            answer: Json = make(**{"project": self.project, **arguments}).execute(
                num_retries=RETRIES
            )
        return answer

    def find(self, method: str, **arguments: Any) -> Json | None:
        """None if there is no such thing."""
        try:
            return self.call(method, **arguments)
        except CloudError as failure:
            if failure.code != "notFound":
                raise
        return None

    def pages(self, method: str, **arguments: Any) -> Iterator[Json]:
        yield (page := self.call(method, **arguments))
        while token := page.get("nextPageToken"):
            yield (page := self.call(method, **arguments, pageToken=token))


def failure_of(operation: Json) -> CloudError | None:
    """An insert that ends with an error leaves no instance."""
    for error in operation.get("error", {}).get("errors", ()):
        return _refusal("instances.insert", error["code"], error.get("message", ""), certain=True)
    return None


def _refusal(method: str, code: str, message: str, certain: bool) -> CloudError:
    short = "RESOURCE_POOL_EXHAUSTED" in code
    return CloudError(f"Compute Engine refused {method}: {code}: {message}", code, certain, short)


def _credentials(path: str | None) -> tuple[Any, str | None]:
    import google.auth
    from google.auth.exceptions import GoogleAuthError
    from google.oauth2.service_account import Credentials

    # The SDK's messages can quote the file, so none of them is passed on.
    try:
        if path:
            credentials = Credentials.from_service_account_file(path, scopes=_SCOPES)
            project = credentials.project_id
        else:
            credentials, project = google.auth.default(_SCOPES)
    except (GoogleAuthError, OSError, ValueError, AttributeError):
        raise CloudError(
            f"the server cannot read a service account's key from {path}. Correct credentials_file."
            if path
            else "the server has no Google Cloud credentials. Give it a service account, or set "
            "GOOGLE_APPLICATION_CREDENTIALS, or name a credentials_file."
        ) from None
    return credentials, project


@contextmanager
def _translated_errors(method: str) -> Iterator[None]:
    from google.auth.exceptions import GoogleAuthError, TransportError
    from googleapiclient.errors import HttpError
    from httplib2 import HttpLib2Error

    try:
        yield
    except HttpError as error:
        try:
            code = json.loads(error.content)["error"]["errors"][0]["reason"]
        except (ValueError, LookupError, TypeError):
            code = str(error.status_code)
        # A repeat has the first attempt's request id, and so its result, unless it is throttled.
        unsure = error.status_code >= 500 or error.status_code in (409, 429) or code in _THROTTLED
        raise _refusal(method, code, error.reason, certain=not unsure) from None
    except (OSError, HTTPException, HttpLib2Error, TransportError) as error:
        raise CloudError(f"cannot reach Compute Engine: {error}") from None
    except GoogleAuthError:
        raise CloudError("Google did not accept the server's credentials. Renew them.") from None
