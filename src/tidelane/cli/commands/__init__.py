"""The command line takes the `commands` of each module here.

Every one is imported on every run, so each imports what is heavy inside its functions.
"""
