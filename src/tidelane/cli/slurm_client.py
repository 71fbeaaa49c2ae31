"""Where the programs of `tidelane slurm-commands` begin. It imports as little as it can."""

import sys

from tidelane.batch import remote


def main(command: str, words: list[str]) -> int:
    try:
        if command in ("srun", "salloc"):
            from tidelane.cli import slurm_allocations

            return slurm_allocations.main(server(), command, words)
        return remote.main(server(), command, words)
    except remote.Failure as failure:
        print(f"{command}: error: {failure}", file=sys.stderr)
        return 1


def server() -> remote.Server:
    from tidelane.host.home import find_access
    from tidelane.model.errors import TidelaneError

    try:
        access = find_access()
    except TidelaneError as error:
        raise remote.Failure(error) from None
    return remote.Server([access.url, *access.others], access.token, access.ca_file or "")
