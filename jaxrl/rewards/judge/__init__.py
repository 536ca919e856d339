"""The `judge` reward: another model scores each response by a rubric."""
