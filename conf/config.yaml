# These are the default choices. The default values are in trainer/config, and docs/config.md lists every key.
# Later entries win, and the command line beats them all.
defaults:
  - _self_
  - hardware: auto
  - method: quatro
  - data: math
  - eval: math500
  - prompt: chat
  - optim: adamw
  - adapter: none
  - model: qwen2.5-math-1.5b
  - curriculum: none
  - experiment: null
  - override hydra/env: tether
