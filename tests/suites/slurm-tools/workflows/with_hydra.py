"""Each job of a sweep writes a file, and then sleeps for as long as it is told."""

import os
import time
from pathlib import Path

import hydra


@hydra.main(version_base=None)
def main(config):
    Path(f"hydra-{config.x}.txt").write_text(os.environ["SLURM_ARRAY_TASK_ID"])
    time.sleep(config.get("sleep", 0))


if __name__ == "__main__":
    main()
