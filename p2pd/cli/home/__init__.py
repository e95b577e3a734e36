"""Making a home, checking its settings, and running its daemon."""
