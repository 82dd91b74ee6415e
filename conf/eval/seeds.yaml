# Each row is only a seed, from which rollout.env makes the problem. These are the odd seeds, which training never has.
name: seeds
