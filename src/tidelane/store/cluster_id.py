"""What tells this cluster from all others. It is in the database, so it follows a backup."""

import hmac
import secrets

from sqlalchemy import Engine, insert, select

from tidelane.store.batch_keys import batch_secret
from tidelane.store.schema import cluster


def cluster_id(database: Engine) -> str:
    """The name on the cluster's machines at a provider."""
    with database.begin() as connection:
        if (id_ := connection.scalar(select(cluster.c.id))) is None:
            connection.execute(insert(cluster).values(id=(id_ := secrets.token_hex(6))))
    return str(id_)


def fingerprint(database: Engine) -> str:
    """What agents and gateways know the cluster by.

    The id would not do: it is made at its first use, so a backup may be older than it. Every
    release has made the batch secret before it answered its first request.
    """
    return hmac.digest(batch_secret(database), b"cluster fingerprint", "sha256").hex()[:16]
