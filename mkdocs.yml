site_name: ddpfn
theme: readthedocs
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
nav:
  - Tour: index.md
  - Tasks:
      - losses.md
      - metrics.md
      - data.md
      - accumulation.md
      - precision.md
      - validation.md
      - logging.md
      - profiling.md
      - checkpoints.md
      - virtual-ranks.md
      - wrappers.md
      - own-steps.md
      - own-loop.md
      - testing.md
      - devices.md
      - many-machines.md
      - hugging-face.md
      - recipes.md
      - migrating.md
  - Background:
      - exactness.md
      - performance.md
      - how-it-works.md
  - Look-up:
      - troubleshooting.md
      - checkpoint-format.md
      - reference.md
      - contributing.md
