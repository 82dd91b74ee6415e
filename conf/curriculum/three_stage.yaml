# These stages take MATH from easy to hard in 500 steps. A stage may also set data, prompts, group_size, max_new_tokens
# and max_prompt_tokens. What it leaves out comes from the run.
stages:
  - steps: 100
    filter: { level: [Level 1, Level 2] }
  - steps: 200
    filter: { level: [Level 3, Level 4] }
  - steps: 200
    filter: { level: [Level 4, Level 5] }
