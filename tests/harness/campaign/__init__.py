"""The real core and the journal's codec, in a small world where everything goes wrong.

The simulator models what GPUs cost. This models what networks, disks and clocks do, and judges the
core by what happens on the nodes, not by its own books. One seed decides all of it.
"""
