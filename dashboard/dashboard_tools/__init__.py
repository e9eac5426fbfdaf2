"""Scripts that measure and photograph the dashboard and the gate. They do not ship in the wheel."""
