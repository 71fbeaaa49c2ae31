"""Power through IPMI 2.0, with ipmitool."""

import asyncio
import os
from subprocess import DEVNULL, PIPE
from urllib.parse import parse_qs, urlsplit

from tidelane.model.errors import TidelaneError

PORT = 623


class Ipmi:
    """An address is `ipmi://HOST[:PORT][?cipher=SUITE]`."""

    def __init__(self, user: str) -> None:
        self._user = user

    async def is_on(self, address: str, password: str) -> bool:
        return not (await self._power(address, password, "status")).endswith("is off")

    async def power_on(self, address: str, password: str) -> None:
        await self._power(address, password, "on")

    async def power_off(self, address: str, password: str, force: bool) -> None:
        await self._power(address, password, "off" if force else "soft")

    async def _power(self, address: str, password: str, command: str) -> str:
        url = urlsplit(address)
        flags = ["-I", "lanplus", "-H", url.hostname or "", "-p", str(url.port or PORT)]
        flags += [part for suite in parse_qs(url.query).get("cipher", ()) for part in ("-C", suite)]
        try:
            # With -E the password is taken from the environment, and stays out of `ps`.
            process = await asyncio.create_subprocess_exec(
                *("ipmitool", *flags, "-U", self._user, "-E", "-N", "1", "-R", "2"),
                *("chassis", "power", command),
                env={"PATH": os.environ.get("PATH", os.defpath), "IPMI_PASSWORD": password},
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=DEVNULL,
            )
        except FileNotFoundError:
            raise TidelaneError("the server has no ipmitool. Install it") from None
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        if process.returncode:
            raise TidelaneError("it cannot be reached, or refused the login")
        return output.decode(errors="replace").strip()
