"""What a run reports: metrics, progress, warnings, memory, profiles and the HTML report."""
