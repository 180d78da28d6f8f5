defaults:
  - smoke
