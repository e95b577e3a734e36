"""The causal language model learner that the daemon starts. It joins the run through `attach`."""
