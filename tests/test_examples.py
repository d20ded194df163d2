import numpy as np
import pytest
import torch

import kinelex
from kinelex.data.obstacle import Obstacle


def test_examples_hold_the_recorded_chunk_and_a_state_with_fresh_seeded_noise():
    data = Obstacle().demonstrations(20)
    examples = kinelex.ActionExamples(data, state_noise=0.05)

    def states(seed):
        torch.manual_seed(seed)
        batches = torch.utils.data.DataLoader(examples, 100, collate_fn=list)
        return np.array([example["state"] for batch in batches for example in batch])

    np.testing.assert_array_equal(states(0), states(0))
    assert (states(0) != states(1)).all()
    np.testing.assert_allclose((states(0) - data.states).std(0) / data.states.std(0), 0.05, rtol=0.15)
    np.testing.assert_allclose(examples.standardize(data.states).std(0), 1, atol=0.02)
    example = examples[23]
    assert example["prompt"] == "Pass on either side."
    np.testing.assert_array_equal(example["actions"], data.actions[23:33])
    tokens = examples.tokenizer.encode(example["actions"], state=example["state"])
    assert abs(examples.tokenizer.decode(tokens, state=example["state"]) - example["actions"]).max() < 0.05


def test_examples_need_a_state():
    with pytest.raises(kinelex.KinelexError, match="has no state"):
        kinelex.ActionExamples(kinelex.Dataset(np.zeros((9, 2)), fps=3))
