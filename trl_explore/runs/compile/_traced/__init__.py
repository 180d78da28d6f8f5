"""Speed that needs torch's private names: the guard-free tracer.

Nothing here is needed to run. It is chosen only on the torch versions that it is tested with.
"""
