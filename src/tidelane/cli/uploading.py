"""Sending workdirs along with the specs that need them."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tidelane.cli.connecting import transport
from tidelane.host.home import home
from tidelane.model.errors import Refused


def with_snapshots(
    specs: Sequence[dict[str, Any]], send: bool = True, needed: bool | None = None
) -> list[dict[str, Any]]:
    """The specs, with `snapshot` filled in where a node may not have their workdir.

    Unless `needed` says so, the server is asked whether there are such nodes.
    """
    result, server = list(specs), transport()
    digests: dict[str, str] = {}
    for place, spec in enumerate(specs):
        workdir, upload = spec.get("workdir"), spec.get("upload")
        if not workdir or upload is False or spec.get("snapshot"):
            continue
        if not upload:
            if needed is None:
                needed = server.call("GET", "/uploads", dict[str, bool])["needed"]
            if not (needed and os.path.isdir(workdir)):
                continue
        if workdir not in digests:
            from tidelane.formats.workdir_archive import pack

            try:
                packed = pack(Path(workdir), leaving_out=home())
            except Refused as refusal:
                raise Refused(*(replace(p, document=place) for p in refusal.problems)) from None
            digest = digests[workdir] = hashlib.sha256(packed).hexdigest()
            if send and not server.call("POST", f"/uploads/{digest}/keep", bool):
                server.call("PUT", f"/uploads/{digest}", bytes, body=packed)
        result[place] = {**spec, "snapshot": digests[workdir]}
    return result
