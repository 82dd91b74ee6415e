# Each row is only a seed, from which rollout.env makes the problem. These are the even seeds.
name: seeds
