"""The HTTP surface. The app takes the `router` of each module here, with its lifespan.

Handlers are coroutines, since the state may be read only from the loop that writes it.
"""
