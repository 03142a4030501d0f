"""What sotjit tells about its own work: events, their wording, and checks against eager."""
