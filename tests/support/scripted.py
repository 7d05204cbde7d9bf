"""An engine that says what it is told to, in a real model's vocabulary."""

from mmhandoff.adapters.interface import Step


class Scripted:
    context_tokens, prefix_reuse = 16384, False
    sampling_features = ("response_format",)

    def __init__(self, real, script=""):
        self.model, self.tokenizer, self.script = real.model, real.tokenizer, script
        self.sampling = None  # the last that it was given
        self.failure = None  # raised in place of the end token

    async def generate(self, checked, rows, sampling):
        self.sampling = sampling
        for token_id in self.tokenizer.encode(self.script).ids:
            yield Step(token_id, 0.0, False, 0)
        if self.failure:
            raise self.failure
        yield Step(self.tokenizer.token_to_id("<|im_end|>"), 0.0, True, 0)
