"""What a kept sample of a stored format must still show in every later version."""

import hashlib
import json

import msgspec

from tidelane.forecast.track import Track
from tidelane.model.units import DAY, MINUTE, NEVER
from tidelane.store import audit, demand, energy, history, uses
from tidelane.store.alerts import Alerts
from tidelane.store.api_keys import ApiKeys
from tidelane.store.batch_keys import batch_secret
from tidelane.store.cluster_id import cluster_id
from tidelane.store.gpu_spans import spans_since
from tidelane.store.ledger import Ledger
from tidelane.store.secrets import Secrets
from tidelane.store.service_history import load_service_periods
from tidelane.store.token_usage import usage_between
from tidelane.store.tokens import Tokens
from tidelane.store.uploads import Uploads

SECRET_KEY = "this key seals only the kept samples"


def what_users_see(live):
    client = live.client
    details = [client.describe(workload.id) for workload in client.workloads(finished=True)]
    return {
        "declarations": [s for s in client.specs() if s["type"] not in ("job", "service")],
        "nodes": [node.name for node in client.nodes()],
        "workloads": {
            w.id: [w.name, w.queue, w.exit_code, w.spec, [entry.event for entry in w.events]]
            for w in details
        },
    }


def what_is_stored(database, key_file):
    """The tables beside the journal's, through their own readers, before a server ages them."""
    secrets, alerts = Secrets(database, key_file), Alerts(database)
    entries = audit.read_entries(database, None, None, 0, 1000)
    tokens = Tokens(database).by_digest.values()
    stored = {
        "alerts": alerts.waiting,
        "audit": [[entry.user, entry.action, entry.target, entry.outcome] for entry in entries],
        "batch key": hashlib.sha256(batch_secret(database)).hexdigest(),
        "cluster": cluster_id(database),
        "demand": _demand(database),
        "energy": list(energy.use_between(database, 0, NEVER).items()),
        "history": history.load_periods(database, 60),
        "ledger": _ledger(database),
        "secrets": {s.name: secrets.reveal(s.owner, s.name) for s in secrets.listed(None)},
        "tokens": {t.id: [t.identity.user, t.identity.role, t.expires_ns] for t in tokens},
        "upload": Uploads(database).read("ada", "example", 0).decode(),
        "uses": uses.read_uses(database, ended=True),
    }
    if keys := ApiKeys(database).by_digest:  # Format 1 had none.
        stored["keys"] = keys
        stored["token usage"] = usage_between(database, 0, NEVER, ["key", "service", "model"])
    if services := load_service_periods(database, 60):  # Nor had format 2 these.
        stored["services"] = services
        stored["GPU spans"] = spans_since(database, ["a"], 0, 100)
    return json.loads(msgspec.json.encode(stored))


def _demand(database):
    track = Track(MINUTE, DAY)
    for chunk in demand.load_chunks(database, "ada/chat"):
        track.restore(chunk.number, chunk.samples)
    return track.read(0, 3).tolist()


def _ledger(database):
    books = Ledger(database).snapshot(NEVER)
    sheet = books.sheet(0, NEVER)
    names, places = sheet.workloads
    rows = zip(places.tolist(), sheet.rows.tolist(), strict=True)
    held = [[names[place], sheet.accounts[account], *rest] for place, (account, *rest) in rows]
    return {"prices": books.prices.history, "held": sorted(map(_compact, held))}


def _compact(value):
    return msgspec.json.encode(value).decode().replace('"', "")
