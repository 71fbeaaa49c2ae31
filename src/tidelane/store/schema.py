"""Every table of the database."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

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

tokens = Table(
    "tokens",
    metadata,
    Column("digest", String, primary_key=True),
    Column("user", String, nullable=False),
    Column("role", String, nullable=False),
    Column("groups", JSON, nullable=False),
    Column("created_ns", BigInteger, nullable=False),
    Column("expires_ns", BigInteger, nullable=False),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("digest", String, primary_key=True),
    Column("owner", String, nullable=False),
    Column("name", String, nullable=False),
    Column("services", JSON, nullable=False),
    Column("rpm", BigInteger),
    Column("tpm", BigInteger),
    Column("created_ns", BigInteger, nullable=False),
    Column("expires_ns", BigInteger, nullable=False),
)

token_usage = Table(
    "token_usage",
    metadata,
    Column("period_ns", BigInteger, primary_key=True, autoincrement=False),
    Column("user", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("service", String, primary_key=True),
    Column("model", String, primary_key=True),
    Column("queue", String, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("estimated_requests", BigInteger, nullable=False),
)

usage_sources = Table(
    "usage_sources",
    metadata,
    Column("source", String, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("time_ns", BigInteger, nullable=False),
)

secrets = Table(
    "secrets",
    metadata,
    Column("owner", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("sealed", LargeBinary, nullable=False),
    Column("updated_ns", BigInteger, nullable=False),
)

batch_keys = Table("batch_keys", metadata, Column("secret", LargeBinary, primary_key=True))

audit = Table(
    "audit",
    metadata,
    Column("position", Serial, primary_key=True),
    Column("time_ns", BigInteger, nullable=False),
    Column("user", String, nullable=False),
    Column("role", String, nullable=False),
    Column("action", String, nullable=False),
    Column("target", String, nullable=False),
    Column("outcome", String, nullable=False),
    Column("detail", String, nullable=False),
    Index("audit_by_user", "user", "position"),
)

cluster = Table("cluster", metadata, Column("id", String, primary_key=True))

uploads = Table(
    "uploads",
    metadata,
    Column("owner", String, primary_key=True),
    Column("digest", String, primary_key=True),
    Column("part", Integer, primary_key=True, autoincrement=False),
    Column("used_ns", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

meters = Table(
    "meters",
    metadata,
    Column("node", String, primary_key=True),
    Column("meter", LargeBinary, nullable=False),
)

recent_usage = Table(
    "recent_usage",
    metadata,
    Column("position", Serial, primary_key=True),
    Column("intervals", LargeBinary, nullable=False),
)

usage_blocks = Table(
    "usage_blocks",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("start_ns", BigInteger, nullable=False),
    Column("end_ns", BigInteger, nullable=False, index=True),
    Column("block", LargeBinary, nullable=False),
)

price_history = Table("price_history", metadata, Column("prices", LargeBinary, nullable=False))

budget_alerts = Table(
    "budget_alerts",
    metadata,
    Column("id", String, primary_key=True),
    Column("time_ns", BigInteger, nullable=False),
    Column("message", JSON, nullable=False),
    Column("delivered", Boolean, nullable=False),
)

uses = Table(
    "measured_use",
    metadata,
    Column("workload", String, primary_key=True),
    Column("last_ns", BigInteger, nullable=False, index=True),
    Column("ended", Boolean, nullable=False),
    Column("figures", LargeBinary, nullable=False),
)

energy = Table(
    "energy",
    metadata,
    Column("hour_ns", BigInteger, primary_key=True, autoincrement=False),
    Column("node", String, primary_key=True),
    Column("source", String, primary_key=True),
    Column("joules", Float, nullable=False),
    Column("saved_joules", Float, nullable=False),
    Column("on_s", Float, nullable=False),
    Column("off_s", Float, nullable=False),
)

demand = Table(
    "demand",
    metadata,
    Column("service", String, primary_key=True),
    Column("track", String, primary_key=True),
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("expires_ns", BigInteger, nullable=False, index=True),
    Column("samples", LargeBinary, nullable=False),
)

history = Table(
    "history",
    metadata,
    Column("step_s", Integer, primary_key=True, autoincrement=False),
    Column("start_s", BigInteger, primary_key=True, autoincrement=False),
    Column("period", LargeBinary, nullable=False),
)

service_history = Table(
    "service_history",
    metadata,
    Column("step_s", Integer, primary_key=True, autoincrement=False),
    Column("start_s", BigInteger, primary_key=True, autoincrement=False),
    Column("services", LargeBinary, nullable=False),
)

gpu_spans = Table(
    "gpu_spans",
    metadata,
    Column("position", Serial, primary_key=True),
    Column("node", String, nullable=False),
    Column("end_ns", BigInteger, nullable=False),
    Column("span", LargeBinary, nullable=False),
    Index("gpu_spans_by_node", "node", "end_ns"),
)
