"""report.html: one self-contained page about a run. No torch is needed to write it."""
