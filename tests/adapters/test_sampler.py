"""The built-in engine's sampler, on logits that no model of the tests gives."""

import pytest
import torch

from mmhandoff.adapters.transformers.sampler import Sampler
from mmhandoff.core.errors import InternalError
from mmhandoff.core.sampling import Sampling


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_logit_that_is_not_finite_fails_the_answer(value):
    sampler = Sampler(Sampling(max_tokens=2, temperature=0), [1], {0}, None)
    logits = torch.arange(1000.0)
    assert sampler.draw(logits, 0).token_id == 999
    logits[500] = value
    with pytest.raises(InternalError, match=r"engine\.not_finite"):
        sampler.draw(logits, 0)
