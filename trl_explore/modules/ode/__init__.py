"""World models for decisions at irregular times, their ODE solvers, and planning with them."""
