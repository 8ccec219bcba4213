"""The backend-consistency suite: `cases` says what to compute, and the tests how to judge it."""
