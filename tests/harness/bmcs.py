"""BMC emulators on loopback: `python -m harness.bmcs ipmi PORT FILE` or `redfish PORT FOLDER`."""

import sys
from pathlib import Path

USER, PASSWORD = "admin", "bmc-s3cret"
SYSTEM = "27946b59-9e44-4fa7-8e91-f3527a1ef094"


def ipmi(port, switch):
    """pyghmi's BMC, with its power state in a file."""
    from pyghmi.ipmi.bmc import Bmc

    class Switch(Bmc):
        def get_power_state(self):
            return switch.read_text()

        def power_on(self):
            switch.write_text("on")

        def power_shutdown(self):
            switch.write_text("off")

    switch.write_text("on")
    Switch({USER: PASSWORD}, port=port, address="::ffff:127.0.0.1").listen()


def redfish(port, folder):
    """sushy-tools's emulator, over TLS and with a login. Its hosts switch at once."""
    import bcrypt
    from sushy_tools.emulator import main
    from sushy_tools.emulator.resources.systems import fakedriver

    fakedriver.random.randint = lambda *_: 0
    hashed = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()
    (folder / "logins").write_text(f"{USER}:{hashed}\n")
    settings = {
        "SUSHY_EMULATOR_AUTH_FILE": str(folder / "logins"),
        "SUSHY_EMULATOR_STATE_DIR": str(folder),
        "SUSHY_EMULATOR_FAKE_SYSTEMS": [
            {"uuid": SYSTEM, "name": "host", "power_state": "On", "nics": []}
        ],
    }
    (folder / "conf").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    pem = str(folder / "bmc.pem")
    sys.argv[1:] = ["--fake", "--config", str(folder / "conf"), "-i", "127.0.0.1", "-p", str(port)]
    sys.argv += ["--ssl-certificate", pem, "--ssl-key", pem]
    main.main()


if __name__ == "__main__":
    {"ipmi": ipmi, "redfish": redfish}[sys.argv[1]](int(sys.argv[2]), Path(sys.argv[3]))
