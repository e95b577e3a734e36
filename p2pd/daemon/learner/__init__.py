"""The daemon's side of its learner: starting it, giving it orders and publishing its cuts."""
