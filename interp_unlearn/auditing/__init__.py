"""The whole verdict: its configuration, scores, tests and decision. `docs/verdict.md` has the formulas."""
