"""The questions that an estimate answers, each as requests to the engine."""
