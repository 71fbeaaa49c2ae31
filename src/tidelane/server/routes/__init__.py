"""The HTTP surface. `app.py` lists the `router` of each module here.

Handlers are coroutines, since the state may be read only from the loop that writes it.
"""
