"""About how many tokens a node's data holds, and of what kind, without tokenizing all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from p2pd.data.dataset import Dataset
from p2pd.data.examples import ExampleKind
from p2pd.data.token_survey import TokenSurvey

TOKENIZED_CHARACTERS = 2_000_000  # of each dataset
COUNTED_CHARACTERS = 200_000_000

_PLAIN = ("passage", "ending", "text")


@dataclass
class DataEstimate:
    tokens: int = 0
    work: int = 0
    longest: int = 0  # in tokens, of the examples that are cut off if they do not fit a row
    kinds: set[ExampleKind] = field(default_factory=set)
    is_exact: bool = True
    is_whole: bool = True  # False if there is more than was counted

    @property
    def has_pairs(self) -> bool:
        return not self.kinds.isdisjoint(("text_pair", "chat_pair"))

    @property
    def has_answers(self) -> bool:
        return not self.kinds.issubset(_PLAIN)


def estimate(datasets: Sequence[Dataset], new_survey: Callable[[], TokenSurvey]) -> DataEstimate:
    found = DataEstimate()
    for dataset in datasets:
        plain, answered = new_survey(), new_survey()
        used, sampled, characters = set[TokenSurvey](), 0, 0
        for example in dataset:
            if characters > COUNTED_CHARACTERS:
                found.is_whole = False
                break
            characters += example.characters
            if sampled < TOKENIZED_CHARACTERS:
                sampled += example.characters
                survey = plain if example.kind in _PLAIN else answered
                survey.add(example, show=False)
                used.add(survey)
                found.kinds.add(example.kind)
        found.is_exact &= sampled == characters
        for survey in used:
            report = survey.report(dataset)
            found.tokens += round(report["tokens"] * characters / max(sampled, 1))
            found.work += round(report["work"] * characters / max(sampled, 1))
            if survey is answered:
                found.longest = max(found.longest, report["lengths"]["max"])
    return found
