"""What users call: `evaluate`, `KDE`, groups, the classifier and the drop-ins."""
