# A run writes its own folder, so Hydra writes none.
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
