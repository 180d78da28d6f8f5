"""Our recipes and their peers, each as a process that trains in bursts on command.

`benchmarks/speed.py` times them in turns. Those in one race have the same network sizes, batch and
update ratio.
"""
