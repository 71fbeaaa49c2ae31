"""The secret from which the members of a Slurm script's job get the key that they share."""

import secrets

from sqlalchemy import Engine, select

from tidelane.store.schema import batch_keys


def batch_secret(database: Engine) -> bytes:
    """It is stored, because a server may restart between the launches of one gang."""
    with database.begin() as connection:
        if (secret := connection.scalar(select(batch_keys.c.secret))) is None:
            secret = secrets.token_bytes(32)
            connection.execute(batch_keys.insert().values(secret=secret))
        return bytes(secret)
