"""Three model-written workloads. Each has notes that never change, and one identifier that is corrected."""

import random
from collections.abc import Callable
from typing import NamedTuple

_PEOPLE = ["Amara", "Bo", "Chen", "Dara", "Emil", "Farid", "Greta", "Hana", "Ines", "Jonas"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]


class Workload(NamedTuple):
    name: str
    fact: str
    question: str
    prefix: str
    things: list[str]
    sentences: list[str]

    def identifier(self, version: int) -> str:
        return f"{self.prefix}-{1000 + (7919 * version + 3301) % 9000}"

    def stating(self, version: int) -> str:
        return self.fact.format(self.identifier(version))

    def sentence(self, rng: random.Random, thing: str | None = None) -> str:
        slots = {"who": rng.choice(_PEOPLE), "day": rng.choice(_DAYS), "n": rng.randrange(2, 60)}
        return rng.choice(self.sentences).format(thing=thing or rng.choice(self.things), **slots)

    def note(self, rng: random.Random, num_tokens: int, count: Callable[[str], int], thing: str | None = None) -> str:
        text = self.sentence(rng, thing)
        while count(text) < num_tokens:
            text += " " + self.sentence(rng, thing)
        return text


SUPPORT = Workload(
    "support",
    "The refund reference of this customer is {}.",
    "What is the refund reference of this customer?",
    "RF",
    ["printer", "kettle", "sofa", "bicycle", "mattress", "camera"],
    [
        "On {day} the customer wrote that the {thing} had arrived {n} days late.",
        "{who} offered to collect the {thing}, and the customer asked for a morning visit.",
        "The warranty of the {thing} has {n} weeks left.",
        "The customer prefers mail to calls about the {thing}, says {who}.",
        "A spare part for the {thing} left the warehouse on {day}.",
    ],
)
CODING = Workload(
    "coding",
    "The build to deploy is {}.",
    "Which is the build to deploy?",
    "BLD",
    ["parser", "scheduler", "login page", "billing job", "search index", "image cache"],
    [
        "{who} split the {thing} into {n} functions, and the tests still pass.",
        "The {thing} leaks a file handle when its input is empty.",
        "A profile on {day} showed that the {thing} spends {n} percent of its time in locks.",
        "Changes to the {thing} need a review by {who}.",
        "The {thing} retries {n} times before it logs an error.",
    ],
)
RESEARCH = Workload(
    "research",
    "The dataset used in the main study is {}.",
    "Which is the dataset used in the main study?",
    "DS",
    ["coral reefs", "glaciers", "honey bees", "wheat rust", "solar flares", "sleep"],
    [
        "A survey of {thing} by {who} covers {n} sites and finds no trend.",
        "The seminar on {day} doubted the controls in the work on {thing}.",
        "Two papers on {thing} disagree by {n} percent, perhaps because their samples differ.",
        "{who} will repeat the measurements of {thing} in the spring.",
        "The review of {thing} lists {n} open questions.",
    ],
)
WORKLOADS = [SUPPORT, CODING, RESEARCH]
