"""The one owner of the round machine, and the jobs that it starts."""
