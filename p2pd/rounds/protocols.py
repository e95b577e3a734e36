"""How the protocols differ. One round machine plays them all, and reads this table."""

from dataclasses import dataclass

from p2pd.core.manifest import Version


@dataclass(frozen=True)
class Protocol:
    finished_wins: bool  # in fork choice, a chain that has reached its count outranks a heavier one
    tallies: bool  # heads say whose work they count, so that late work and lighter branches can still join
    max_contributions: int  # of one author in one head
    work_vouches_for_norm: bool  # and the other way round, in weighing
    head_names_passed_over: bool  # else only the proposer's signature covers it
    chains_amendments: bool  # each names the one before it, and of rivals all nodes pick the same
    measures: bool  # candidates and statuses say how long things take, and how much data there is


PROTOCOLS: dict[Version, Protocol] = {
    1: Protocol(
        finished_wins=True,
        tallies=False,
        max_contributions=3,
        work_vouches_for_norm=False,
        head_names_passed_over=False,
        chains_amendments=False,
        measures=False,
    ),
    2: Protocol(
        finished_wins=False,
        tallies=True,
        max_contributions=16,
        work_vouches_for_norm=True,
        head_names_passed_over=True,
        chains_amendments=True,
        measures=True,
    ),
}
