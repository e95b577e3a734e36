"""The messages that the daemon exchanges with its neighbours."""
