"""Secrets on their way into a launch, and out of the log that comes back."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from tidelane.core.queries import ClusterState
from tidelane.model.errors import Problem, TidelaneError
from tidelane.model.protocol import Launch, LogChunk
from tidelane.model.records import Allocation
from tidelane.store.secrets import Secrets

MIN_MASKED_START = 4
MIN_MASKED_LINE = 12
MAX_MASKS = 100_000


class Mask:
    """Puts a star for each byte of a secret, so that offsets into the log stay true."""

    def __init__(self, values: Iterable[str]) -> None:
        whole = {value.strip().encode() for value in values} - {b""}
        lines = {line.strip() for value in whole for line in value.splitlines()}
        self._values = whole | {line for line in lines if len(line) >= MIN_MASKED_LINE}
        self._tail, self._end = b"", 0

    def over(self, offset: int, data: bytes) -> bytes:
        """A secret may straddle chunks, so what could be the start of one is masked at once."""
        before = self._tail if offset == self._end else b""
        text = before + data
        masked = bytearray(text)
        for value in self._values:
            start, at = value[:MIN_MASKED_START], -1
            while (at := text.find(start, at + 1)) >= 0:
                if value.startswith(found := text[at : at + len(value)]):
                    masked[at : at + len(found)] = b"*" * len(found)
        self._tail = text[-max(map(len, self._values), default=1) :]
        self._end = offset + len(data)
        return bytes(masked[len(before) :])


class Vault:
    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self._masks: dict[str, Mask] = {}

    def missing(self, owner: str, names_by_field: Mapping[str, str]) -> list[Problem]:
        problems = []
        for field, name in names_by_field.items():
            try:
                self.secrets.reveal(owner, name)
            except TidelaneError as error:
                problems.append(Problem(str(error), field))
        return problems

    def with_secrets(self, state: ClusterState, allocation: Allocation, launch: Launch) -> Launch:
        wanted = state.workloads[allocation.workload].spec.secrets
        try:
            values = {key: self.secrets.reveal(launch.owner, name) for key, name in wanted.items()}
        except TidelaneError as error:
            # Failing with the cause in its log is better than running without the secret.
            return replace(launch, command=("/bin/sh", "-c", 'echo "$0" >&2; exit 1', str(error)))
        if values:
            self._masks.setdefault(allocation.id, Mask(values.values()))
            if len(self._masks) > MAX_MASKS:
                live = state.allocations
                self._masks = {id_: mask for id_, mask in self._masks.items() if id_ in live}
        return replace(launch, env=launch.env | values) if values else launch

    def redact(self, chunk: LogChunk) -> bytes:
        mask = self._masks.get(chunk.allocation)
        return mask.over(chunk.offset, chunk.data) if mask else chunk.data
