import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recall_heads import TEXT, WINDOW, step, train_head
from transformers import AutoTokenizer, DynamicCache

from memplane.cli.oda import read_corpus
from memplane.cli.oda import train_head as command
from memplane.cli.output import CommandError
from memplane.engine.download import ModelError
from memplane.engine.on_demand.cost_model import CostModel
from memplane.engine.on_demand.head import RecallHead, load_head
from memplane.engine.on_demand.ngram_matches import NUM_MATCH_FEATURES, find_matches
from memplane.engine.on_demand.steps import StepCosts
from memplane.engine.on_demand.training import fitting, gains
from memplane.engine.on_demand.training.passages import cut_passages, plant_lookups
from memplane.engine.on_demand.training.workspace import Workspace


@torch.no_grad()
def test_the_gains_of_one_pass_equal_those_of_a_local_step_after_each_full_history(tiny_model, monkeypatch):
    monkeypatch.setattr(gains, "_TILE_TOKENS", 13)
    model, tokens = gains.load_model(tiny_model, "cpu"), random.Random(0).choices(range(400, 420), k=75)
    examples, cache, expected = gains.measure_gains(model, tokens, WINDOW), DynamicCache(), []
    for count, (token, following) in enumerate(itertools.pairwise(tokens), 1):
        local = step(
            model, cache, token, is_local=True, recalled=find_matches(np.array(tokens[:count]), WINDOW, 4).recalled
        )
        cache.crop(-1)
        full = step(model, cache, token, is_local=False)
        near, far = (torch.distributions.Categorical(logits=model.lm_head(each)) for each in (local, full))
        divergence = torch.distributions.kl_divergence(far, near)
        expected.append((full, (far.logits - near.logits)[following], divergence, near.entropy()))
    full, gain, divergence, entropy = map(torch.stack, zip(*expected, strict=True))
    first = 4 + WINDOW
    assert not gain[:first].any() and gain[first] != 0
    torch.testing.assert_close(examples[3:], (gain[first:], divergence[first:], entropy[first:]), atol=1e-3, rtol=0)
    torch.testing.assert_close(examples.previous_NE.float(), full[first - 1 : -1], atol=0.02, rtol=0)
    assert examples.tokens_N.tolist() == tokens[first:-1]


def test_the_head_learns_which_steps_gain_and_has_about_30m_parameters_at_full_size(tmp_path):
    torch.manual_seed(0)
    work, embed, head = Workspace(tmp_path, "job"), torch.nn.Embedding(9, 8).requires_grad_(False), RecallHead(8, 16)
    for index in range(10):
        previous, matches = torch.randn(1000, 8), torch.randn(1000, NUM_MATCH_FEATURES)
        labels = [(matches[:, 0] > 1) * 3.0 for _ in range(3)]
        work.put(index, gains.Examples(previous, torch.randint(9, (1000,)), matches, *labels))
    fitting.fit(head, embed, work, list(range(9)), print)
    (point,), _ = fitting.evaluate(head, embed, work, [9], [0.25])
    assert point.full_step_share == 0.25 and point.gain_kept > 0.9
    with torch.device("meta"):
        assert 28e6 < sum(each.numel() for each in RecallHead(2048, 1024).parameters()) < 34e6


def test_a_run_that_is_stopped_resumes_and_ends_with_the_same_head(tiny_model, tiny_head, tmp_path):
    out, lines = tmp_path / "head.safetensors", []
    for stop_at in ("passage 1 of", "round 2 of"):

        def stop(line, stop_at=stop_at):
            if stop_at in line:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            train_head(tiny_model, out, stop)
    with pytest.raises(ModelError, match="another model, text or options"):
        train_head(tiny_model, out, text=TEXT.upper())
    train_head(tiny_model, out, lines.append)
    assert "10 of 10 passages are done" in lines[0] and "round 3 of" in lines[1]
    assert out.read_bytes() == tiny_head.read_bytes() and list(tmp_path.iterdir()) == [out]
    metadata = load_head(out)[1]
    assert (metadata.version, metadata.model, metadata.window) == (2, tiny_model.name, WINDOW)


def test_passages_do_not_overlap_and_planted_facts_return_from_beyond_the_window(tiny_model):
    tokenizer, text = AutoTokenizer.from_pretrained(tiny_model), " ".join(f"<{n}>" for n in range(2000))
    for count in (3, 1000):
        passages = cut_passages(tokenizer, text, count, 1000)
        starts = [text.index(tokenizer.decode(each)) for each in passages]
        ends = [start + len(tokenizer.decode(each)) for start, each in zip(starts, passages, strict=True)]
        assert len(passages) == min(count, 10) and all(map(int.__le__, ends, starts[1:])) and ends[-1] > len(text) / 2
    planted = plant_lookups(tokenizer, tokenizer.encode(" ." * 1024), 256, random.Random(0))
    early, late = tokenizer.decode(planted[:400]), tokenizer.decode(planted[400:])
    assert len(planted) == 1024 and any(word in late for word in early.split() if any(map(str.isdigit, word)))


def test_the_command_reads_folders_as_they_are_saved_and_names_what_is_wrong(tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (folder := tmp_path / "texts").mkdir()
    (folder / "A.TXT").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    (folder / "b.jsonl").write_text('\n{"content": "three"}\n\n')
    (folder / "c.png").write_bytes(b"\x89")
    assert read_corpus([folder]) == "one\ntwo\n\nthree"
    sizes, out = {"window": WINDOW, "width": 8, "tokens": 1000}, tmp_path / "head.safetensors"
    for paths, given_out, more, message in [
        ([folder], out, {}, "The text fills 0 passages"),
        ([folder], out, {"window": 2000}, "--window of at most 1024"),
        ([folder], out, {"tokens": 5}, "Give at least 960"),
        ([folder / "c.png"], out, {}, "not UTF-8"),
        ([folder], folder / "A.TXT", {}, "exists"),
    ]:
        with pytest.raises(CommandError, match=message):
            command(str(tiny_model), paths, given_out, 0.3, **sizes | more)
    (folder / "d.md").write_text(TEXT)
    command(str(tiny_model), [folder], out, 0.3, **sizes)
    assert f"{load_head(out)[1].threshold:.4f}" in next(
        x for x in capsys.readouterr().out.split("\n") if "default" in x
    )


@given(st.floats(1e-3, 1), st.floats(1e-9, 1e-4), st.integers(1, 64), st.integers(300, 100_000), st.booleans())
def test_the_cost_model_follows_the_break_even_rule(base_s, token_s, count, length, decides_late):
    costs, model, full_s = StepCosts(token_s, 0), CostModel(260, decides_late), base_s + token_s * count * length
    assert not model.wins(costs, [length] * count, 0, count)
    model.note_step(costs, count, count * length, False, full_s)
    local_s = base_s + token_s * count * 260
    margin = 0.97 - ((local_s if decides_late else local_s / 2) + full_s / 2) / full_s
    assert abs(margin) < 1e-6 or model.wins(costs, [length] * count, 0, count) == (margin > 0)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 20))
def test_matches_tell_which_endings_stood_beyond_the_window_and_which_in_it(tokens, window):
    features, recalled = find_matches(np.array(tokens), window, 4)
    far = range(4, len(tokens) - window)
    assert len(set(recalled)) == len(recalled) and set(far) >= set(recalled)
    assert set(recalled) >= {place for place in far if tokens[place - 1] == tokens[-1]}
    matches = np.reshape(features, (6, -1))
    for length, (novel_share, far_count, _, _, has_near, *_) in zip((1, 2, 3, 4, 6, 10), matches, strict=True):
        ends = [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]
        far = [tokens[end] for end in ends if end <= len(tokens) - window]
        near = [tokens[end] for end in ends[len(far) :]]
        assert (has_near, novel_share > 0) == (bool(near), bool(set(far) - set(near)))
        assert np.exp(2 * far_count) == pytest.approx(max(len(far), 1))


def test_the_passages_around_the_two_longest_matches_are_recalled():
    tokens = np.arange(100, 1100)
    for end, length in ((100, 3), (300, 4), (500, 1), (999, 4)):
        tokens[end + 1 - length : end + 1] = [1, 2, 3, 4][-length:]
    assert find_matches(tokens, 50, 4).recalled == [*range(285, 317), *range(85, 117), 501]
