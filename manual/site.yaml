# Zensical's settings. `manual/pages.py` completes the menu, and writes this file into `build/`.
site_name: trl_explore
docs_dir: manual
site_dir: site
use_directory_urls: false  # So that the site also works from a folder, without a server.
theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]
extra_css: [wide.css]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            extensions: [manual.docstrings]
            docstring_options: {warnings: false}  # It asks for types that signatures already have.
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - comparison.md
  - Guides:
      - own_env.md
      - benchmarks.md
      - extending.md
      - own_recipe.md
      - your_code.md
      - sb3_cleanrl.md
      - choosing.md
      - compiling.md
      - runs.md
      - studies.md
      - scaling.md
      - deploying.md
      - logs.md
      - troubleshooting.md
  - Methods:
      - methods.md
      - bonuses.md
      - encoders.md
      - replay.md
  - Recipes:
      - recipes.md
      - r2d2.md
      - ppo.md
      - minigrid.md
      - sac.md
      - dqn.md
      - latent_ode.md
      - dreamer.md
  - Results:
      - results.md
      - speed.md
  - Development:
      - architecture.md
      - development.md
  - Reference:
      - reference.md
