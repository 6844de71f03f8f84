"""Questions, file readers, answer matching, prompt formatting and the bundled concepts. No model."""
