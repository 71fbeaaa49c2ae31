"""The `sitecustomize` of a job, which every Python process in it runs, of whatever version.

So it keeps to what Python 2 can parse, imports nothing that takes time, and leaves the path and the
environment's own `sitecustomize` as they would be without it.
"""

import os
import sys

if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.realpath(__file__))
    if sys.version_info >= (3, 8):  # noqa: UP036
        __import__("_tidelane_injection").start()
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _folder]
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
        sys.modules[__name__] = _this
