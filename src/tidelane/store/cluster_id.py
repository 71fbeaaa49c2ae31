"""The name by which providers tell this cluster's machines from all others."""

import secrets

from sqlalchemy import Engine, insert, select

from tidelane.store.schema import cluster


def cluster_id(database: Engine) -> str:
    with database.begin() as connection:
        if (id_ := connection.scalar(select(cluster.c.id))) is None:
            connection.execute(insert(cluster).values(id=(id_ := secrets.token_hex(6))))
    return str(id_)
