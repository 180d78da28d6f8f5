"""The tracer, which turns a whole step on a CPU into one C++ file.

``tracing`` records the step's operators, ``lowering`` describes the simple ones as statements about
memory, ``fusion`` joins those into loops, ``source`` writes the loops out, and ``program`` builds
and calls them. torch runs every other operator, between the loops.

It needs torch's private names. So it is chosen only on the torch versions that it is tested with,
and nothing here is needed to run.
"""
