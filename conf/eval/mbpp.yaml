# These Python tasks are graded by their unit tests, in a sandbox. See docs/code.md.
name: google-research-datasets/mbpp
subset: full
verifier: rewards.unit_tests
