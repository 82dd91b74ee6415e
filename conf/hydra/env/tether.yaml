# @package _global_
# These are Tether's settings of Hydra. They come before any primary config, so a user's own can change them.
defaults:
  - optional /tether: defaults # trainer/cli/app.py stores every key's default under this name when Hydra runs a job.
  - override /hydra/launcher: tether
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  job:
    name: tether
  help:
    app_name: Tether # Tether recognises the files that it wrote by this line.
  # An empty name asks for a fresh folder under outputs/ or multirun/. A sweep's jobs are named by their overrides.
  run:
    dir: ""
  sweep:
    dir: ""
    subdir: ""
