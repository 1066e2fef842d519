"""Where a trial's time and memory went, and where its workers stood still."""
