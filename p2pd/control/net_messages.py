"""What the commands that diagnose the network ask the daemon."""
