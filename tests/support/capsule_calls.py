"""Capsules, and prompts that quote them, over HTTP."""

FILLER = "The shop opens at nine and closes at five. " * 12


def post(cluster, path, **body):
    return cluster.http.post(path, json=body).raise_for_status().json()


def add(cluster, subject, text=None, **fields):
    return post(cluster, "/v1/capsules", subject=subject, text=text, **fields)["id"]


def ask(cluster, replica, subject, *capsules, question="Hello there. " * 12, **options):
    """The prompt's tokens, and the reply's account."""
    options |= {"replica": replica["id"], "subject": subject, "capsules": capsules}
    reply = post(
        cluster,
        "/v1/chat/completions",
        model=replica["model"],
        messages=[{"role": "user", "content": question}],
        max_tokens=1,
        return_token_ids=True,
        memplane=options,
    )
    return reply["prompt_token_ids"], reply["memplane"]


def cached(cluster, replica, tokens):
    return cluster.complete(replica, tokens, 1)[1]["reused"]
