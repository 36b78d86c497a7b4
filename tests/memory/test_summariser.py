"""With a scripted model."""

import pytest
from notes import CURATOR
from scripted_model import ScriptedModel

from memplane.cluster.serving.memory.summariser import Summariser
from memplane.wire.errors import ApiError

pytestmark = pytest.mark.anyio
NO_ROOM = ApiError(400, "The context is too short.")


async def test_a_summary_that_is_cut_is_asked_for_again_and_never_stored(notes):
    async def summarise(*answers):
        source = notes.store.get(CURATOR, notes.add("A long story."), None)
        return await Summariser(notes.store, ScriptedModel(*answers), "m").summarise("acme", "", [source])

    assert (await summarise("It beg", NO_ROOM, {"whole": True})).text == '{"whole": true}'
    with pytest.raises(ApiError, match="did not finish"):
        await summarise("It beg", "It began wh")
