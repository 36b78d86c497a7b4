"""A file of conversations, as a user brings to `memplane bench replay`."""

import json
import uuid


def save_chats(path, count, num_turns):
    """Each turn adds about 300 tokens."""

    def messages(name):
        for turn in range(num_turns):
            yield {"role": "user", "content": f"{name}, turn {turn}: " + "read the next line. " * 55}
            yield {"role": "assistant", "content": "Done."}

    path.write_text("".join(json.dumps({"messages": [*messages(uuid.uuid4().hex)]}) + "\n" for _ in range(count)))
    return str(path)
