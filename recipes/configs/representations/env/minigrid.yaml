defaults:
  - /representations/env/gym@_here_
