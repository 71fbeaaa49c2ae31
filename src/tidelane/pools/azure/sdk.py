"""Microsoft's clients, and their errors as a pool's. Only the pool's subprocess imports this."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.core.pipeline import PipelineRequest, PipelineResponse
from azure.core.pipeline.policies import SansIOHTTPPolicy
from azure.core.settings import settings
from azure.identity import DefaultAzureCredential
from azure.mgmt.compute import ComputeManagementClient
from azure.mgmt.core.tools import get_arm_endpoints
from azure.mgmt.network import NetworkManagementClient

from tidelane.pools.azure.virtual_machine import SHORTAGES
from tidelane.pools.cloud.client import CloudError

MAX_RETRY_AFTER_S = 15


class Sdk:
    def __init__(self, subscription: str) -> None:
        logging.getLogger("azure").setLevel(logging.ERROR)  # The pool's reason says it once.
        cloud = get_arm_endpoints(settings.azure_cloud())
        self.endpoint = os.environ.get("AZURE_RESOURCE_MANAGER_URL") or cloud["resource_manager"]
        self._attempts = _Attempts()
        credential = DefaultAzureCredential()
        with self.calling("signing in"):  # One that was made too early would never look again.
            credential.get_token(*cloud["credential_scopes"])
        options: dict[str, Any] = {
            "base_url": self.endpoint,
            "retry_total": 3,
            "connection_timeout": 5,
            "read_timeout": 20,
            "polling_interval": 2,
            "per_retry_policies": [self._attempts],
        }
        self.compute = ComputeManagementClient(credential, subscription, **options)
        self.network = NetworkManagementClient(credential, subscription, **options)

    @property
    def may_have_created(self) -> bool:
        """Whether an attempt of the last call was anything but refused."""
        return self._attempts.unrefused_puts > 0

    @contextmanager
    def calling(self, purpose: str) -> Iterator[None]:
        self._attempts.unrefused_puts = 0
        try:
            yield
        except _Throttled as error:
            message = f"Azure is throttling {purpose} for {error}s more"
            raise CloudError(message, "TooManyRequests") from None
        except HttpResponseError as error:
            if isinstance(error, ClientAuthenticationError) and not error.error:
                raise _sign_in_failure(error) from None
            code = str(error.error.code if error.error else error.status_code)
            detail = error.error.message if error.error else error.reason
            status = error.status_code or 500
            certain = status < 500 and status != 429 and not self.may_have_created
            message = f"Azure refused {purpose}: {code}: {detail}"
            raise CloudError(message, code, certain, short=code in SHORTAGES) from None
        except AzureError as error:
            raise CloudError(f"cannot reach Azure: {error}") from None


class _Throttled(Exception):
    pass


class _Attempts(SansIOHTTPPolicy[Any, Any]):
    """Sees each attempt of a call, which the SDK's retries hide.

    The SDK would also sleep through a Retry-After of many minutes, and hold up the whole pool.
    """

    def __init__(self) -> None:
        self.unrefused_puts = 0
        self._quiet_until_s: dict[str, float] = {}
        """By method, since Azure counts reads, writes and deletions apart."""

    def on_request(self, request: PipelineRequest[Any]) -> None:
        method = request.http_request.method
        if (left_s := self._quiet_until_s.get(method, 0) - time.monotonic()) > 0:
            raise _Throttled(round(left_s))
        self.unrefused_puts += method == "PUT"

    def on_response(
        self, request: PipelineRequest[Any], response: PipelineResponse[Any, Any]
    ) -> None:
        method, answer = request.http_request.method, response.http_response
        self.unrefused_puts -= method == "PUT" and 400 <= answer.status_code < 500
        wait = answer.headers.get("Retry-After", "")
        if answer.status_code == 429 and wait.isdecimal() and int(wait) > MAX_RETRY_AFTER_S:
            self._quiet_until_s[method] = time.monotonic() + int(wait)
            raise _Throttled(wait)


def _sign_in_failure(error: ClientAuthenticationError) -> CloudError:
    """Its text lists every source that was tried, with the output of helper programs."""
    if code := re.search(r"AADSTS\d+", str(error)):
        return CloudError(f"Microsoft Entra refused the server's credentials ({code[0]}).")
    if "Authentication failed" in str(error):
        return CloudError(
            "the server could not sign in to Microsoft Entra. Check that it can reach it."
        )
    return CloudError(
        "the server has no Azure credentials. Give it a managed identity, or set AZURE_TENANT_ID, "
        "AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
    )
