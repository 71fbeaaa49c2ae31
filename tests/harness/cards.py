"""The cards that the double for NVML shows."""

import json
import os
from pathlib import Path

FAKE_NVML = Path(__file__).with_name("fake_nvml")


class Cards:
    def __init__(self, folder, *cards):
        self._path, self._cards = Path(folder) / "cards.json", [dict(card) for card in cards]
        path = os.pathsep.join(filter(None, [str(FAKE_NVML), os.environ.get("PYTHONPATH")]))
        every = ",".join(map(str, range(len(cards))))
        self.env = {"FAKE_NVML": str(self._path), "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": every}
        self.change(0)

    def change(self, index, **facts):
        self._cards[index] |= facts
        draft = self._path.with_suffix(".new")
        draft.write_text(json.dumps(self._cards))
        draft.replace(self._path)

    def held(self, index):
        """What each living process has allocated in the ledger, in MiB."""
        entries = self._path.parent.glob(f"ledger/{index}-*")
        held = {int(entry.name.partition("-")[2]): int(entry.read_text()) for entry in entries}
        return {pid: mib for pid, mib in held.items() if Path(f"/proc/{pid}").exists()}
