from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.cluster.serving.metrics import SeenChunks
from memplane.kvpool.index.keys import KeyChain


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(0, 2), max_size=8), max_size=12))
def test_it_counts_the_longest_prefix_that_any_earlier_prompt_had(prompts):
    seen, prefixes = SeenChunks(), {()}
    for tokens in prompts:
        (chain := KeyChain(bytes(16), 1, salt="")).extend(tokens)
        own = [tuple(tokens[:length]) for length in range(len(tokens) + 1)]
        assert seen.add(chain.keys) == max(len(prefix) for prefix in own if prefix in prefixes)
        prefixes.update(own)
