"""Power through Redfish."""

from base64 import b64encode
from typing import Any

import aiohttp
from yarl import URL

from tidelane.host.listening import trusting
from tidelane.model.errors import TidelaneError

SYSTEMS = "/redfish/v1/Systems"
_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes, for a host name and for an IP address.


class Redfish:
    """An address is the BMC's, or that of one system if it manages several."""

    def __init__(self, user: str, ca_file: str | None, check_hostname: bool) -> None:
        self._user, self._tls = user, trusting(ca_file)
        # With the public authorities and no name, anybody's certificate would pass.
        self._tls.check_hostname = check_hostname or not ca_file
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=15, connect=3))

    async def is_on(self, address: str, password: str) -> bool:
        # PoweringOn and PoweringOff both mean that something may run.
        return bool((await self._system(address, password))["PowerState"] != "Off")

    async def power_on(self, address: str, password: str) -> None:
        await self._reset(address, password, "On")

    async def power_off(self, address: str, password: str, force: bool) -> None:
        await self._reset(address, password, "ForceOff" if force else "GracefulShutdown")

    async def close(self) -> None:
        await self._session.close()

    async def _reset(self, address: str, password: str, kind: str) -> None:
        system = await self._system(address, password)
        action = system.get("Actions", {}).get("#ComputerSystem.Reset", {})
        if not (target := action.get("target")):
            raise TidelaneError("it offers no way to switch the power")
        allowed = action.get("ResetType@Redfish.AllowableValues") or [kind]
        if kind not in allowed and kind != "ForceOff" and "PushPowerButton" in allowed:
            kind = "PushPowerButton"
        await self._call(address, target, password, {"ResetType": kind})

    async def _system(self, address: str, password: str) -> dict[str, Any]:
        path = URL(address).path.rstrip("/")
        if not path.startswith(f"{SYSTEMS}/"):
            members = (await self._call(address, SYSTEMS, password)).get("Members", [])
            paths = [str(member.get("@odata.id")) for member in members]
            if len(paths) != 1:
                raise TidelaneError(f"add the path of one system: {', '.join(paths[:4])}")
            path = paths[0]
        system = await self._call(address, path, password)
        if not system.get("PowerState"):
            raise TidelaneError("it does not tell the power state")
        return system

    async def _call(
        self, address: str, path: str, password: str, body: object = None
    ) -> dict[str, Any]:
        """Only the path is taken from what a BMC says, so the password goes to no other host."""
        login = b64encode(f"{self._user}:{password}".encode()).decode()
        try:
            async with self._session.request(
                "POST" if body else "GET",
                URL(address).with_path(URL(path).path),
                json=body,
                headers={"Authorization": f"Basic {login}"},
                ssl=self._tls,
                allow_redirects=False,
            ) as response:
                if response.status in (401, 403):
                    raise TidelaneError("it refused the login. Check bmc_user and the password")
                if response.status >= 300:
                    raise TidelaneError(f"it answered with HTTP status {response.status}")
                answer = {} if body else await response.json(content_type=None)
        except aiohttp.ClientConnectorCertificateError as error:
            raise _untrusted(error.certificate_error) from None
        except (aiohttp.ClientError, TimeoutError):
            raise TidelaneError("it cannot be reached") from None
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise TidelaneError("it does not speak Redfish")
        return answer


def _untrusted(error: Exception) -> TidelaneError:
    if getattr(error, "verify_code", None) in _NAME_MISMATCHES:
        return TidelaneError(
            "its certificate is for another name. Use that name in its address, or put the "
            'certificate in bmc_ca_file and set "bmc_check_hostname: false"'
        )
    cause = getattr(error, "verify_message", error)
    return TidelaneError(
        f"its certificate is not trusted ({cause}). Put a valid one in bmc_ca_file"
    )
