"""R2D2 with curiosity at the labyrinth's published setting, written three ways.

Each is a process that trains in bursts on command, so that `benchmarks/speed.py` can time them in
turns. All use the same env, network sizes, batch, update ratio, fused Adam and allocator setting.
"""
