like: shared/ode_smoke
fit: {patience: 1}
planner: {horizon: 2, candidates: 8, elites: 2, refit_every: 96}
