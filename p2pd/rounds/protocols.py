"""How the protocols differ. One round machine plays them all, and reads this table."""

from dataclasses import dataclass

from p2pd.core.manifest import Version


@dataclass(frozen=True)
class Protocol:
    version: Version  # of its candidates, heads and amendments
    finished_wins: bool  # in fork choice, a chain that has reached its count outranks a heavier one
    head_names_passed_over: bool  # else only the proposer's signature covers it
    chains_amendments: bool  # each names the one before it
    measures: bool  # candidates and statuses say how long things take, and how much data there is


PROTOCOLS: dict[Version, Protocol] = {
    1: Protocol(1, finished_wins=True, head_names_passed_over=False, chains_amendments=False, measures=False),
    2: Protocol(2, finished_wins=False, head_names_passed_over=True, chains_amendments=True, measures=True),
}
