"""The bundle's `__main__`: unpacks its wheels and runs `tidelane doctor --gpu` with its arguments.

It needs only the standard library, and installs nothing outside a temporary folder.
"""

import io
import os
import platform
import signal
import subprocess
import sys
import tempfile
from zipfile import ZipFile


def main() -> int:
    with ZipFile(os.path.dirname(__file__)) as bundle, tempfile.TemporaryDirectory() as site:
        wanted = (bundle.read("python-version").decode(), "x86_64")
        found = ("{}.{}".format(*sys.version_info), platform.machine())
        if found != wanted:
            sys.exit(
                "This bundle is for Python {} on {}, and this is Python {} on {}. ".format(
                    *wanted, *found
                )
                + "Run it with that Python, or make another with: make gpu-bundle BUNDLE_PYTHON=3.N"
            )
        for name in bundle.namelist():
            if name.endswith(".whl"):
                ZipFile(io.BytesIO(bundle.read(name))).extractall(site)
        env = dict(os.environ)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (site, env.get("PYTHONPATH"))))
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Each check would compile the packages anew.
        command = [sys.executable, "-P", "-m", "tidelane", "doctor", "--gpu", *sys.argv[1:]]
        with subprocess.Popen(command, env=env, start_new_session=True) as doctor:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: doctor.terminate())
            return doctor.wait()


if __name__ == "__main__":
    sys.exit(main())
