from rewards.reach import Reach


def reward_with(leaf):
    shared = [leaf]
    for _ in range(50):
        shared = [shared, shared]
    return lambda completions, **_: [len(shared)] * len(completions)


def test_data_that_is_reached_by_many_paths_is_hashed_once_and_still_counts():
    first, same, other = (Reach(reward_with(leaf)).hashes() for leaf in (1, 1, 2))
    assert first == same != other
