"""The journal's tables. Other modules of this package add theirs to the same `metadata`."""

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, MetaData, String, Table

metadata = MetaData()
# SQLite numbers rows by itself only for a column declared as exactly INTEGER.
Serial = BigInteger().with_variant(Integer, "sqlite")

stored_format = Table(
    "format", metadata, Column("version", Integer, primary_key=True, autoincrement=False)
)

leader = Table(
    "leader",
    metadata,
    Column("epoch", BigInteger, primary_key=True, autoincrement=False),
    Column("beat", BigInteger, nullable=False),
    Column("holder", String, nullable=False),
    Column("url", String, nullable=False),
)

servers = Table(
    "servers",
    metadata,
    Column("holder", String, primary_key=True),
    Column("url", String, nullable=False),
)

journal = Table(
    "journal",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("time_ns", BigInteger, nullable=False),
    Column("batch", LargeBinary, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("batch", LargeBinary, nullable=False),
)

archive = Table(
    "archive",
    metadata,
    Column("id", String, primary_key=True),
    Column("owner", String, nullable=False),
    Column("name", String, nullable=False),
    Column("array_id", String, nullable=False),
    Column("submitted_ns", BigInteger, nullable=False),
    Column("finished_ns", BigInteger, nullable=False),
    Column("record", LargeBinary, nullable=False),
    Index("archive_by_name", "owner", "name", "submitted_ns"),
    Index("archive_by_array", "array_id"),
    Index("archive_by_end", "finished_ns"),
)

notices = Table(
    "notices",
    metadata,
    Column("position", Serial, primary_key=True),
    Column("workload", String, nullable=False),
    Column("time_ns", BigInteger, nullable=False),
    Column("notice", LargeBinary, nullable=False),
    Index("notices_by_workload", "workload", "position"),
)
